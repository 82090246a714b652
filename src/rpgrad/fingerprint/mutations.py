"""The variables and attributes that the user's code modifies as it runs. They are its state, not its definition."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from rpgrad.fingerprint.bytecode import Access, Member, summarise_code
from rpgrad.fingerprint.files import get_module_file, is_user_file

type Slot = tuple[int, object]
"""The id of an object and the key of one of its members. The key None stands for the whole object."""

MISSING: Any = object()

_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
_ENTRY_POINTS = frozenset({"reset", "step", "close", "render", "observe", "action_mask", "action_masks"})
_MUTABLE_CONTAINERS = (list, dict, set, deque, bytearray, np.ndarray)


def find_modified_slots(functions: Iterable[FunctionType], owners: Iterable[object]) -> set[Slot]:
    """Return the slots that `functions` modify, and those that the methods of `owners` modify through `self`.

    `owners` are instances or classes. A method that no other code calls, such as a setter, is ignored.
    """
    functions, owners = list(functions), list(owners)
    classes = dict.fromkeys(owner if isinstance(owner, type) else type(owner) for owner in owners)
    methods = {cls: list(_iter_methods(cls)) for cls in classes}
    all_methods = {method for class_methods in methods.values() for method in class_methods}
    callers = (function for function in (*functions, *all_methods) if function.__name__ not in _CONSTRUCTORS)
    called_names = _ENTRY_POINTS.union(*(summarise_code(function.__code__).names for function in callers))

    def iter_mutations(function: FunctionType) -> Iterator[Access]:
        if function not in all_methods or function.__name__ in called_names or function.__name__.startswith("__"):
            accesses = summarise_code(function.__code__).accesses
            yield from (access for access in accesses if access.is_assigned or access.is_modified)

    slots = set()
    for function in functions:
        for access in iter_mutations(function):
            namespace, value = get_variable(function, access)
            slots.add(_resolve_slot((id(namespace), access.variable), value, access))
    for owner in owners:
        is_class = isinstance(owner, type)
        for method in methods[owner if is_class else type(owner)]:
            for access in iter_mutations(method):
                if access.is_global or (access.variable,) != method.__code__.co_varnames[:1]:
                    continue
                if is_class:  # `self.name = ...` leaves the class's attribute unchanged
                    is_relevant = access.variable == "cls" or access.is_modified or len(access.members) > 1
                else:
                    is_relevant = method.__name__ not in _CONSTRUCTORS
                if is_relevant:
                    slots.add(_resolve_slot(None, owner, access))
    return {slot for slot in slots if slot is not None}


def get_variable(function: FunctionType, access: Access) -> tuple[object, object]:
    """Return the globals or the cell that holds the variable of `access`, and its value or `MISSING`."""
    if access.is_global:
        return function.__globals__, function.__globals__.get(access.variable, MISSING)
    if access.variable not in (names := function.__code__.co_freevars):
        return None, MISSING
    cell = (function.__closure__ or ())[names.index(access.variable)]
    try:
        return cell, cell.cell_contents
    except ValueError:  # not assigned yet
        return cell, MISSING


def get_member(owner: object, member: Member) -> object:
    """Return the stored `member` of `owner`, or `MISSING`. This executes none of the user's code."""
    if not member.is_attribute:
        return dict.get(owner, member.key, MISSING) if isinstance(owner, dict) else MISSING
    if member.key == "__class__":
        return owner if isinstance(owner, type) else type(owner)
    namespaces = map(vars, owner.__mro__) if isinstance(owner, type) else [get_attributes(owner)]
    return next((namespace[member.key] for namespace in namespaces if member.key in namespace), MISSING)


def get_attributes(owner: object) -> dict[str, Any]:
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}


def get_slot(owner: object, key: object) -> Slot:
    return id(vars(owner) if isinstance(owner, ModuleType) else owner), key


def unwrap_descriptor(member: object) -> object:
    """Return the function of a property, a static method or a class method, and any other `member` unchanged."""
    match member:
        case property():
            return member.fget
        case cached_property():
            return member.func
        case staticmethod() | classmethod():
            return member.__func__
    return member


def _iter_methods(cls: type) -> Iterator[FunctionType]:
    for base in cls.__mro__:
        if issubclass(base, gym.Env) or is_user_file(get_module_file(base.__module__)):
            members = map(unwrap_descriptor, vars(base).values())
            yield from (member for member in members if isinstance(member, FunctionType))


def _resolve_slot(slot: Slot | None, value: object, access: Access) -> Slot | None:
    """Return the slot that `access` modifies, given the `slot` and the `value` of its variable."""
    for member in access.members:
        if value is MISSING:
            return None
        slot, value = get_slot(value, member.key), get_member(value, member)
    if access.is_assigned:
        return slot if access.members or value is not MISSING else None
    return (id(value), None) if isinstance(value, _MUTABLE_CONTAINERS) else None
