"""Escaping of the user's text for output to a terminal."""

import re

# The C0 and C1 controls, the line and paragraph separators, and the controls that reorder bidirectional text.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_line(text: object) -> str:
    """Return `text` on one line, with each control character as its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_lines(text: object, indent: str = "") -> str:
    """Escape each line of `text`. An `indent` for all but the first keeps them from passing as other messages."""
    return f"\n{indent}".join(map(escape_line, str(text).split("\n")))
