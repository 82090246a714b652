"""`Agent.act` as an ONNX model: flatten, normalise, run the module, sample, mask, scale and clip."""

import json

import numpy as np
import onnx

from rpgrad.errors import InputError
from rpgrad.policies.agent import Agent
from rpgrad.runs.export.families import HEAD_BUILDERS, Features, Heads
from rpgrad.runs.export.graph import Graph, TensorName
from rpgrad.runs.export.noise import add_action_noise
from rpgrad.runs.part_names import format_part_name
from rpgrad.spaces import MASK_KEY, Layout, Part
from rpgrad.spaces.masks import TERNARY_FLAGS


def build_onnx_model(policy: Agent) -> onnx.ModelProto:
    """Return a model with an input for each part of the observation and an output for each part of the action.

    The model of a policy that samples its actions also has the input `noise`.
    """
    module, spaces, graph = policy.module, policy.spaces, Graph()
    if type(module) not in HEAD_BUILDERS or not policy.spec.is_feed_forward:
        raise make_custom_module_error(type(module).__name__)
    for prefix, layout in (("observation", spaces.observation), ("action", spaces.action)):
        names = [format_part_name(prefix, part) for part in layout.parts]
        if len(set(names)) < len(names):
            raise InputError(
                f"Two parts of the {prefix} space have the same ONNX name, {max(names, key=names.count)!r}. "
                "Rename the keys that contain dots."
            )
    inputs = {part: _add_observation_input(graph, part) for part in spaces.observation.parts if part.size}
    features = _build_features(graph, policy, inputs)
    heads = HEAD_BUILDERS[type(module)](graph, module, features)
    if not policy.deterministic:
        heads = add_action_noise(graph, heads, spaces.action)
    if spaces.masked:
        mask = graph.cast(_build_action_mask(graph, policy, inputs, features), bool)
        if (option_indices := spaces.action.declared_option_indices) is not None:
            mask = graph.add_node("Gather", mask, option_indices.astype(np.int64), axis=1)
        heads = heads._replace(logits=_mask_logits(graph, heads.logits, mask, spaces.action))
    _add_action_outputs(graph, spaces.action, heads)
    metadata = {"spaces": json.dumps(spaces.to_json()), "actions": policy.action_mode}
    if policy.objective:
        metadata["objective"] = json.dumps(policy.objective.to_keywords())
    return graph.build_model(metadata)


def make_custom_module_error(class_name: str) -> InputError:
    return InputError(f"Only the built-in policies can be exported to ONNX, and {class_name} is your own module.")


def _add_observation_input(graph: Graph, part: Part) -> TensorName:
    """Add the input for `part`, and return it flattened to one vector for each observation."""
    dtype = np.int64 if part.categorical else np.float32
    return graph.reshape(graph.add_input(format_part_name("observation", part), dtype, part.shape), (part.size,))


def _build_features(graph: Graph, policy: Agent, inputs: dict[Part, TensorName]) -> Features:
    """Normalise the continuous `inputs`, and one-hot encode the categorical ones."""
    layout = policy.spaces.observation
    feature_blocks: list[TensorName] = []
    if continuous_inputs := [tensor for part, tensor in inputs.items() if not part.categorical]:
        shift, scale = policy.normaliser
        centred_inputs = graph.add_node("Sub", graph.concatenate(continuous_inputs), shift)
        feature_blocks.append(graph.add_node("Div", centred_inputs, scale))
    if categorical_parts := [part for part in inputs if part.categorical]:
        lower_bounds = np.concatenate([part.bounds[0] for part in categorical_parts]).astype(np.int64)
        indices = graph.add_node("Sub", graph.concatenate([inputs[part] for part in categorical_parts]), lower_bounds)
        if layout.is_index:
            # Gather wraps a negative index but fails on one that is too large, so map the former to the latter.
            is_negative = graph.add_node("Less", indices, np.int64(0))
            indices = graph.add_node("Where", is_negative, np.int64(layout.option_counts[0]), indices)
            return Features(graph.reshape(indices, ()), is_index=True)
        columns, options = layout.one_hot_indices
        repeated_indices = graph.add_node("Gather", indices, columns - layout.continuous_size, axis=1)
        feature_blocks.append(graph.cast(graph.add_node("Equal", repeated_indices, options), np.float32))
    return Features(graph.concatenate(feature_blocks), is_index=False)


def _build_action_mask(graph: Graph, policy: Agent, inputs: dict[Part, TensorName], features: Features) -> TensorName:
    """Return one flag for each option, from the observation or from a separate input.

    That input is optional if `policy.allowed` has a mask for every state.
    """
    spaces = policy.spaces
    if spaces.mask_in_observation:
        parts = [
            graph.reshape(graph.add_node("Gather", TERNARY_FLAGS, graph.cast(inputs[part], np.int64)), (-1,))
            if is_ternary
            else graph.cast(inputs[part], bool)
            for part, is_ternary in spaces.mask_parts.items()
        ]
        return graph.concatenate(parts)
    option_count = sum(spaces.action.option_counts)
    if policy.allowed is None or spaces.has_empty_mask(np.pad(policy.allowed, ((0, 0), (1, 0)))):
        return graph.add_input(MASK_KEY, np.int8, (option_count,))
    input_mask = graph.cast(graph.add_optional_input(MASK_KEY, np.zeros((1, option_count), np.int8)), np.float32)
    stored_mask = graph.cast(graph.add_node("Gather", np.asarray(policy.allowed, bool), features.tensor), np.float32)
    has_input_mask = graph.cast(graph.add_node("ReduceL1", input_mask, axes=[1]), bool)
    return graph.add_node("Where", has_input_mask, input_mask, stored_mask)


def _mask_logits(graph: Graph, logits: TensorName, mask: TensorName, action_layout: Layout) -> TensorName:
    """Set `logits` to -inf where `mask` is false. The model fails if a coordinate has no allowed option."""
    option_counts = action_layout.option_counts
    option_to_coordinate = np.repeat(np.eye(len(option_counts), dtype=np.float32), option_counts, axis=0)
    allowed_counts = graph.add_node("MatMul", graph.cast(mask, np.float32), option_to_coordinate)
    min_allowed_count = graph.add_node("ReduceMin", allowed_counts, axes=[1])
    is_empty = graph.cast(graph.add_node("Equal", min_allowed_count, np.float32(0)), np.int64)
    # ONNX has no assertion. An empty mask indexes out of bounds, and the runtime's error shows the node's name.
    negative_infinity = graph.add_node(
        "Gather", np.array([-np.inf], np.float32), is_empty, name="the action mask allows no action"
    )
    return graph.add_node("Where", mask, logits, negative_infinity)


def _add_action_outputs(graph: Graph, layout: Layout, heads: Heads) -> None:
    """Add an output for each part of the action: the scaled and clipped mean, or the option with the largest logit."""
    scaling, continuous_actions = layout.scaling, ""
    if layout.continuous_size:
        continuous_actions = graph.apply_affine(heads.means, scaling.scale, scaling.offset)
        if scaling.is_integer.any():
            rounded_actions = graph.add_node("Round", continuous_actions)
            continuous_actions = graph.add_node("Where", scaling.is_integer, rounded_actions, continuous_actions)
        continuous_actions = graph.cast(continuous_actions, np.float64)  # represents every bound exactly
    logit_offsets = np.cumsum([0, *layout.option_counts]).tolist()
    for part, columns in zip(layout.parts, layout.slices, strict=True):
        if not part.size:
            continue
        if part.categorical:
            coordinates = range(columns.start - layout.continuous_size, columns.stop - layout.continuous_size)
            option_indices = [
                graph.add_node("ArgMax", graph.slice_columns(heads.logits, *logit_offsets[index : index + 2]), axis=1)
                for index in coordinates
            ]
            actions = graph.add_node("Add", graph.concatenate(option_indices), part.bounds[0].astype(np.int64))
        else:
            actions = graph.clip(graph.slice_columns(continuous_actions, columns.start, columns.stop), *part.bounds)
        graph.add_output(format_part_name("action", part), actions, part.dtype, part.shape)
