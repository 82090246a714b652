import os
from pathlib import Path

from hypothesis import settings

# Tests share compiled programs with each other, and leave the user's cache alone.
os.environ["RPGRAD_CACHE_DIR"] = str(Path(__file__).parent.parent / ".jax_cache")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
