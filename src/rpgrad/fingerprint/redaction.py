"""Detection and removal of passwords, tokens and API keys, by their name or inside a URL or connection string."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

PLACEHOLDER = "<secret>"

_MAX_DEPTH = 20
_MIN_SECRET_LENGTH = 4  # a smaller number is a parameter of the problem, as in token=3
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_VENDORS = "anthropic|aws|azure|gcp|github|gitlab|google|gurobi|hf|huggingface|openai|slack|stripe|wandb"
_KEY_PREFIXES = (
    "api|access|account|admin|app|auth|client|consumer|deploy|encryption|licen[cs]e|master|private|secret|service|"
    f"shared|signing|ssh|subscription|{_VENDORS}"
)
_SECRET_NAME = re.compile(
    rf"pass_?(word|wd|phrase|code)|(secret|credential)s?$|(^|_)secret_(id|value|string)$|token$"
    rf"|(^|_)(key|token)_({_VENDORS})$|(^|_)token_(value|string)$|(^|_)(admin|db|user)(pass|pwd|pw)$"
    rf"|({_KEY_PREFIXES})_?(key|token)s?(_|$)|(^|_)(pass|pwd|pw|psk|auth|authori[sz]ation|bearer|cookies?|jwt)$"
)
_RATE_NAME = re.compile(r"(^|_)per_[a-z]+$")  # as in cost_per_token
_AMBIGUOUS_NAME = re.compile("key|token|secret", re.IGNORECASE)  # a secret only if its value looks random
_RANDOM_TEXT = re.compile(r"(?=[A-Za-z]{0,15}\d)(?=\d{0,15}[A-Za-z])[A-Za-z\d]{16}")
_EMBEDDED_SECRETS = (
    # scheme://user:password@host, in which both may contain @. It does not match scheme://host:port/path@.
    re.compile(r"://[^\s:/?]*:(?P<secret>(?!\d+[/?])\S{1,4096}?)@(?![^\s/]*@)"),
    re.compile(r"(?:https?|wss?|nats)://(?P<secret>[^\s:/@]+)@"),  # a token in place of the user
    re.compile(r"^(?:jdbc:[\w:]+:)?\w+[:/](?P<secret>[^\s/@]+)@[\w/(]"),  # user/password@host, as Oracle and Go write
    re.compile(r"\bBearer +(?P<secret>[\w.~+/=-]+)"),
)
_ASSIGNED_NAME = re.compile(r"""(?<![\w.-])(?:(?P<name>[\w.-]{1,64})["']?\s*[=:]\s*|(?P<flag>--[\w-]{1,64}) +)""")
_ASSIGNED_VALUE = re.compile(r""""[^"]*"|'[^']*'|\{[^}]*\}|[^;&=\n]+(?=;)|(?:Basic +|Token +)?[^\s;&]+""")
_QUERY_KEY_NAME = re.compile(r"(^key|^app_?id|sig|signature)$", re.IGNORECASE)


def is_secret(name: object, value: object) -> bool:
    """Return whether `value` is a secret as a whole, given the `name` of its argument, key or attribute."""
    if not isinstance(name, str) or value is None or callable(value):
        return False
    if _is_parameter_number(value) or _is_numeric_data(value):
        return False
    if _is_secret_name(name):
        return not (isinstance(value, str) and not value)
    return isinstance(value, str) and bool(_AMBIGUOUS_NAME.search(name) and _RANDOM_TEXT.search(value))


def redact_text(text: str) -> str:
    """Return `text` with `PLACEHOLDER` for the secrets of any URL, connection string or header in it."""
    end = len(text)
    for start, stop in sorted(_iter_secret_spans(text), reverse=True):
        if stop <= end:
            text, end = text[:start] + PLACEHOLDER + text[stop:], start
        elif start < end:  # it overlaps the previous one
            text, end = text[:start] + text[end:], start
    return text


def redact_json(value: Any, name: object = None) -> Any:
    """Return a copy of `value`, which JSON can hold, with `PLACEHOLDER` for each secret."""
    match value:
        case _ if is_secret(name, value):
            return PLACEHOLDER
        case str():
            return redact_text(value)
        case dict():
            return {redact_json(key): redact_json(item, key) for key, item in value.items()}
        case list():
            return [redact_json(item, item_name) for item_name, item in iter_named_items(value)]
    return value


def iter_named_items(items: Iterable[Any]) -> Iterator[tuple[object, Any]]:
    """Yield each item with its name, if it has one: as in `("password", item)` or `[..., "--password", item]`."""
    items = list(items)
    for previous, item in zip([None, *items], items, strict=False):
        is_named = isinstance(previous, str) and (len(items) == 2 or previous.startswith("--"))
        yield previous if is_named else None, item


def find_secrets(value: object, name: object = None, *, is_inside_secret: bool = False, depth: int = 0) -> set[str]:
    """Return the text of each secret in `value`, at any depth of its containers and dataclasses."""
    is_inside_secret = is_inside_secret or is_secret(name, value)
    match value:
        case str() | int() if is_inside_secret:
            return {str(value)}
        case str():
            return {value[start:stop] for start, stop in _iter_secret_spans(value)}
        case Mapping():
            items = [*value.items(), *((None, key) for key in value if not is_inside_secret)]
        case list() | tuple() | set() | frozenset():
            items = iter_named_items(value)
        case _ if dataclasses.is_dataclass(value):
            items = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
        case _:
            return set()
    search = functools.partial(find_secrets, is_inside_secret=is_inside_secret, depth=depth + 1)
    return set().union(*(search(item, key) for key, item in items if depth < _MAX_DEPTH))


def remove_secrets(text: str, secrets: Iterable[str]) -> str:
    """Return `text`, such as an env's error message, with `PLACEHOLDER` for each of `secrets`."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, PLACEHOLDER).replace(repr(secret)[1:-1], PLACEHOLDER)
    return text


@functools.lru_cache(maxsize=1024)
def _is_secret_name(name: str) -> bool:
    snake_case_name = "_".join(_WORD.findall(name)).lower()
    return bool(_SECRET_NAME.search(snake_case_name)) and not _RATE_NAME.search(snake_case_name)


def _is_parameter_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 10 ** (_MIN_SECRET_LENGTH - 1))


def _is_numeric_data(value: object) -> bool:
    """Return whether `value` is an array or a container of parameter numbers, as in `first_pass=[0.9, 0.8]`."""
    if kind := getattr(getattr(value, "dtype", None), "kind", None):  # the CLI's help must not import NumPy
        return kind in "biuf" and getattr(value, "ndim", 0) > 0
    items = list(value.values()) if isinstance(value, dict) else value
    return isinstance(items, list | tuple) and all(map(_is_parameter_number, items))


def _iter_secret_spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _EMBEDDED_SECRETS:
        yield from (match.span("secret") for match in pattern.finditer(text))
    for match in _ASSIGNED_NAME.finditer(text):
        name = match["name"] or match["flag"]
        is_query_key = text.endswith(("?", "&"), 0, match.start()) and _QUERY_KEY_NAME.search(name)
        may_be_secret = is_query_key or _is_secret_name(name) or _AMBIGUOUS_NAME.search(name)
        value = _ASSIGNED_VALUE.match(text, match.end()) if may_be_secret else None
        if value and (is_query_key or is_secret(name, value[0])):
            yield value.span()
