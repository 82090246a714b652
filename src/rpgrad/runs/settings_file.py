"""Read settings from a TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Any

from rpgrad.errors import InputError
from rpgrad.runs.terminal_text import escape_line


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(Path(os.path.expanduser(path)).read_text("utf-8-sig"))  # noqa: PTH111
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"The settings file {path} cannot be read as UTF-8 TOML: {error}") from error
    for name in ("env", "out", "start_from"):
        if isinstance(value := settings.get(name), str) and escape_line(value) != value:
            raise InputError(
                f"In {path}, {name} = {value!r} contains a control character, because a backslash between double "
                "quotation marks starts an escape. Use single quotation marks or forward slashes."
            )
    return settings
