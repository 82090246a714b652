"""The names of the parts of a space, in reports and exported models."""

from rpgrad.spaces import Part


def format_part_name(prefix: str, part: Part) -> str:
    """Return `prefix` and the path of `part` joined by dots, such as `observation` or `observation.stock.0`."""
    return ".".join([prefix, *map(str, part.path)])
