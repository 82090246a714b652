"""Unbiased policy gradients, with honest intervals, for decisions that never end."""

import gc
from typing import Any

import lazy_loader

__version__ = "0.1.0"

# The names are listed in __init__.pyi. Each is imported when first used, so `import rpgrad` is quick.
_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    # Importing JAX creates almost no garbage, but the collections that it triggers take a tenth of its time.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        value = globals()[name] = _import_attribute(name)
        if not gc.get_freeze_count():  # this moves the new objects to the oldest generation without visiting them
            gc.freeze()
            gc.unfreeze()
        return value
    finally:
        if was_enabled:
            gc.enable()
