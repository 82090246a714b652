"""Serialize a policy as JSON and arrays. Deserializing needs neither the env nor the learner."""

from dataclasses import fields
from typing import Any

import equinox as eqx
import jax
import numpy as np

from rpgrad.errors import InputError
from rpgrad.policies.agent import Agent
from rpgrad.policies.linear_gaussian import LinearGaussianPolicy
from rpgrad.policies.network import Network
from rpgrad.policies.normaliser import Normaliser
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.runs.storage.trees import PackedTree, pack_tree, unpack_tree
from rpgrad.spaces import Spaces

# These keys, and the field names of the classes, are part of the run format.
POLICY_FAMILIES: dict[str, type[eqx.Module]] = {
    "network": Network,
    "tabular": TabularPolicy,
    "linear-gaussian": LinearGaussianPolicy,
}
_FAMILY_NAMES = {module_type: name for name, module_type in POLICY_FAMILIES.items()}


def pack_policy(policy: Agent) -> PackedTree:
    """Serialize a built-in module field by field, and a custom module as its pytree leaves.

    The objective, `duration` and `truncation` are settings of the run, and `Run` gives them to the policy.
    """
    module, action_mode = policy.module, {"deterministic": policy.deterministic}
    arrays = {"policy/shift": policy.normaliser.shift, "policy/scale": policy.normaliser.scale}
    if policy.allowed is not None:
        arrays["policy/allowed"] = np.asarray(policy.allowed)
    if type(module) not in _FAMILY_NAMES:
        packed_module = pack_tree(module, "policy")
        data = {"own": type(module).__name__, "leaves": packed_module.data}
        return PackedTree(data | action_mode, {**arrays, **packed_module.arrays})

    def pack_field(value: Any, array_name: str) -> Any:
        if isinstance(value, tuple | list):
            return [pack_field(item, f"{array_name}/{index}") for index, item in enumerate(value)]
        if not eqx.is_array(value):
            return value
        arrays[array_name] = np.asarray(value)
        return {"array": array_name}

    packed_fields = {
        field.name: pack_field(getattr(module, field.name), f"policy/{field.name}") for field in fields(module)
    }
    return PackedTree({"family": _FAMILY_NAMES[type(module)], "fields": packed_fields} | action_mode, arrays)


def unpack_policy(packed: PackedTree, spaces: Spaces, template: object = None) -> Agent:
    """Invert `pack_policy`. A custom module takes its structure from `template`, a module or an `Agent`."""
    data, arrays = packed

    def unpack_field(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(unpack_field, value))
        return arrays[value["array"]] if isinstance(value, dict) else value

    if "own" in data:
        module = _unpack_custom_module(packed, template.module if isinstance(template, Agent) else template)
    else:
        module_type = POLICY_FAMILIES[data["family"]]
        module = module_type(**{name: unpack_field(value) for name, value in data["fields"].items()})
    normaliser = Normaliser(arrays["policy/shift"], arrays["policy/scale"])
    allowed = arrays.get("policy/allowed")
    return Agent.from_module(module, spaces, normaliser, allowed, deterministic=bool(data["deterministic"]))


def _unpack_custom_module(packed: PackedTree, template: object) -> eqx.Module:
    class_name = packed.data["own"]
    if not isinstance(template, eqx.Module) or type(template).__name__ != class_name:
        raise InputError(
            f"The run's policy is the custom module {class_name}, of which only the arrays are stored. "
            f"In Python, pass an instance with the same array shapes as policy={class_name}(...)."
        )
    module = unpack_tree(PackedTree(packed.data["leaves"], packed.arrays), template, f"The policy {class_name}")
    stored_shapes, template_shapes = _get_leaf_shapes(module), _get_leaf_shapes(template)
    if stored_shapes != template_shapes:
        raise InputError(
            f"The stored policy {class_name} has the array shapes {stored_shapes}, but policy has {template_shapes}."
        )
    return module


def _get_leaf_shapes(module: eqx.Module) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(module)]
