"""What a code object computes, reads and modifies. Unlike its source file, it is always available and never stale."""

import dis
import functools
import hashlib
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

_LAYOUT_OPERATIONS = frozenset({"NOP", "EXTENDED_ARG", "NOT_TAKEN", "PUSH_NULL"})  # they vary with line breaks
_METADATA_NAMES = ("__doc__", "__firstlineno__")
_MUTATING_METHODS = frozenset({
    "add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "remove",
    "setdefault", "update",
})  # fmt: skip
# For each operation that assigns to an item: the stack depth of the container. COPY starts an augmented assignment.
_CONTAINER_DEPTHS = {"STORE_SUBSCR": 2, "DELETE_SUBSCR": 2, "STORE_SLICE": 3, "COPY": 2}


class Member(NamedTuple):
    """The attribute `key`, or the item with the constant `key`."""

    key: Any
    is_attribute: bool = True


class Access(NamedTuple):
    """A use of an expression such as `variable.name["key"]`.

    Attributes:
        is_assigned: whether the expression is the target of an assignment.
        is_modified: whether the container that it evaluates to is modified in place.
    """

    variable: str
    is_global: bool
    members: tuple[Member, ...] = ()
    is_assigned: bool = False
    is_modified: bool = False


class CodeSummary(NamedTuple):
    """A code object and those nested in it. `digest` ignores comments, docstrings, line breaks and the position."""

    digest: str
    accesses: tuple[Access, ...]
    names: frozenset[str]
    strings: tuple[str, ...]
    imported_modules: tuple[str, ...]


class _Operation(NamedTuple):
    name: str
    argument: Any
    stack_effect: int


@functools.lru_cache(maxsize=4096)
def summarise_code(code: CodeType) -> CodeSummary:
    operations = _list_operations(code)
    nested = [summarise_code(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    text = repr((parameters, [(name, _format_constant(argument)) for name, argument, _ in operations]))
    accesses = [*_iter_accesses(operations), *(access for summary in nested for access in summary.accesses)]
    strings = [argument for name, argument, _ in operations if name == "LOAD_CONST" and isinstance(argument, str)]
    return CodeSummary(
        hashlib.sha256(text.encode()).hexdigest(),
        tuple(dict.fromkeys(accesses)),
        frozenset(code.co_names).union(*(summary.names for summary in nested)),
        tuple(dict.fromkeys([*strings, *(string for summary in nested for string in summary.strings)])),
        (*_iter_imported_modules(operations), *(name for summary in nested for name in summary.imported_modules)),
    )


def _list_operations(code: CodeType) -> list[_Operation]:
    """Return the instructions of `code`, without the optimisations that depend on its layout."""
    operations: list[_Operation] = []
    indices_by_offset = {}
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        indices_by_offset[instruction.offset] = len(operations)
        if "_FAST" in name and isinstance(argument, tuple):  # two instructions on one line
            for verb, variable in zip(
                (name, name.partition("_FAST_")[2].removeprefix("BORROW_")), argument, strict=True
            ):
                is_load = verb.startswith("LOAD")
                operations.append(_Operation("LOAD_FAST" if is_load else "STORE_FAST", variable, 1 if is_load else -1))
        elif name == "STORE_NAME" and argument in _METADATA_NAMES:
            operations.pop()
        elif name in _LAYOUT_OPERATIONS:
            if name == "PUSH_NULL":
                operations[-1] = operations[-1]._replace(stack_effect=operations[-1].stack_effect + 1)
        else:
            name = "LOAD_CONST" if name == "LOAD_SMALL_INT" else name.removesuffix("_BORROW").removesuffix("_CHECK")
            argument = instruction.argrepr if name == "BINARY_OP" else argument
            operations.append(_Operation(name, argument, dis.stack_effect(instruction.opcode, instruction.arg)))
    return [
        operation._replace(argument=indices_by_offset[operation.argument])
        if dis.opmap.get(operation.name) in dis.hasjump
        else operation
        for operation in operations
    ]


def _format_constant(value: object) -> object:
    match value:
        case CodeType():
            return summarise_code(value).digest
        case frozenset():  # its order depends on the process's hash seed
            return sorted(map(repr, value))
    return value


def _iter_imported_modules(operations: Sequence[_Operation]) -> Iterator[str]:
    """Yield the names that import statements give, each with a leading dot for each level of a relative import."""
    for index, (name, module_name, _) in enumerate(operations):
        if name == "IMPORT_NAME":
            level, members = operations[index - 2].argument, operations[index - 1].argument
            yield "." * level + module_name
            yield from ("." * level + f"{module_name}.{member}".lstrip(".") for member in members or ())


def _iter_accesses(operations: Sequence[_Operation]) -> Iterator[Access]:
    for index, (name, variable, _) in enumerate(operations):
        if name in ("STORE_GLOBAL", "STORE_DEREF"):
            yield Access(variable, name == "STORE_GLOBAL", is_assigned=True)
        elif name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST"):
            is_type_call = operations[index - 1][:2] == ("LOAD_GLOBAL", "type") and operations[index + 1].name == "CALL"
            members = (Member("__class__"),) if is_type_call else ()
            access = Access(variable, name in ("LOAD_GLOBAL", "LOAD_NAME"), members)
            yield _extend_access(access, operations, index + 1 + is_type_call)


def _extend_access(access: Access, operations: Sequence[_Operation], index: int) -> Access:
    """Return `access` with the members that the operations from `index` select, and with what they do to it."""
    members = access.members
    match [operation[:2] for operation in operations[index : index + 4]]:
        case [("LOAD_ATTR", "get"), ("LOAD_CONST", str() as key), ("CALL", 1), *_] | [
            ("LOAD_ATTR", "get"),
            ("LOAD_CONST", str() as key),
            ("LOAD_CONST", _),
            ("CALL", 2),
        ]:
            return access._replace(members=(*members, Member(key, False)))
    match [operation[:2] for operation in operations[index : index + 2]]:
        case [("LOAD_ATTR", key), *_] if key in _MUTATING_METHODS:
            return access._replace(is_modified=True)
        case [("LOAD_ATTR", key), *_]:
            return _extend_access(access._replace(members=(*members, Member(key))), operations, index + 1)
        case [("LOAD_CONST", str() as key), ("BINARY_OP", "[]")]:
            return _extend_access(access._replace(members=(*members, Member(key, False))), operations, index + 2)
        case [("STORE_ATTR", key), *_] | [("COPY", 1), ("LOAD_ATTR", key)]:
            return access._replace(members=(*members, Member(key)), is_assigned=True)
        case [("LOAD_CONST", str() as key), ("STORE_SUBSCR", _) | ("COPY", 2)]:
            return access._replace(members=(*members, Member(key, False)), is_assigned=True)
    depth = 1
    for name, argument, stack_effect in operations[index:]:
        if name in _CONTAINER_DEPTHS:
            return access._replace(is_modified=depth == _CONTAINER_DEPTHS[name] and argument in (None, 2))
        if (depth := depth + stack_effect) <= 1:
            break
    return access
