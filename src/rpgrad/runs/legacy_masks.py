"""Resume a run of format 1 on an env with `action_masks()`, a method that the versions of that format never called."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import gymnasium as gym

from rpgrad.runs.storage.directory import log
from rpgrad.runs.storage.manifest import Manifest
from rpgrad.sampling.simulator import Simulator, open_simulator
from rpgrad.simulators.host import HostEnv, expose_action_masks
from rpgrad.simulators.resolve import EnvLike
from rpgrad.training.settings import Settings


@contextmanager
def open_run_simulator(env: EnvLike, settings: Settings, manifest: Manifest) -> Generator[Simulator]:
    """Like `open_simulator`, but omit the masks that the stored learner state has no columns for."""
    with open_simulator(env, settings) as simulator:
        source = simulator.source
        has_new_masks = manifest.fingerprint is None and simulator.spaces.masked and not manifest.spaces.masked
        if not (has_new_masks and isinstance(source.env, HostEnv)):
            yield simulator
            return
    host_env = replace(source.env, make=partial(_make_unmasked_env, source.env.make))
    with open_simulator(replace(source, env=host_env), settings) as simulator:
        if not simulator.spaces.masked:
            log.warning(
                f"The run was trained without action_masks() of {source.name}, and continues without it. To apply the "
                "masks, train a new run with start_from set to this run's directory."
            )
        yield simulator


def _make_unmasked_env(make: Callable[[], gym.Env]) -> gym.Env:
    """Remove the outermost wrapper, which `make` adds if the env has `action_masks`."""
    env = make()
    return env.env if isinstance(env, gym.Wrapper) and expose_action_masks(env.env) is not env.env else env
