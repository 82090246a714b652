"""Rendering of one episode of a policy as a GIF."""

import io
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium as gym
from PIL import Image

from rpgrad.errors import InputError
from rpgrad.fingerprint.redaction import find_secrets, redact_text, remove_secrets
from rpgrad.policies.agent import Agent
from rpgrad.runs.storage.manifest import Manifest
from rpgrad.simulators import global_rng
from rpgrad.simulators.env_objects import limit_open_envs
from rpgrad.simulators.host import HostEnv
from rpgrad.simulators.instances import EnvInstance, EnvPool
from rpgrad.simulators.resolve import EnvLike, imports_code, resolve_env
from rpgrad.simulators.working_directory import preserve_directory
from rpgrad.spaces import MASK_KEY

_MAX_STEPS = 200
_MAX_FRAME_SIZE = (360, 360)
_TARGET_FPS = 15


class GifResult(NamedTuple):
    """The `gif`, or the `error_message` if rendering failed. Both are None if rendering was not attempted."""

    gif: bytes | None = None
    error_message: str | None = None


def render_episode_gif(policy: Agent, manifest: Manifest, env: EnvLike | None = None) -> GifResult:
    """Render `policy` in `env`, or by default in the env that `manifest` references.

    A manifest is untrusted input, so its reference is resolved only if it is an id in Gymnasium's registry.
    """
    env_like = manifest.reference if env is None else env
    is_registered = isinstance(env_like, str) and env_like in gym.registry and not imports_code(env_like)
    has_unstored_args = "env_args" in manifest.own or bool(manifest.unstored_env_args)
    if env_like is None or (env is None and (not is_registered or has_unstored_args)):
        return GifResult()
    env_args = manifest.settings.get("env_args", {}) if env_like == manifest.reference else {}
    try:
        with global_rng.seed_temporarily(0), preserve_directory(), limit_open_envs(manifest.settings.get("max_envs")):
            host_env = resolve_env(
                env_like, {**env_args, "render_mode": "rgb_array"} if is_registered else env_args
            ).env
            if not isinstance(host_env, HostEnv):
                raise InputError("A compiled env does not support rendering.")
            with closing(EnvPool(host_env, keep_time_limit=True, capacity=1)) as pool, pool.activate(1):
                return GifResult(_record_episode(policy, pool.instances[0]))
    except (Exception, SystemExit) as error:  # a missing display or library must not abort the report
        message = redact_text(remove_secrets(str(error), find_secrets(env_args)))
        if env is not None:
            raise InputError(f"Cannot render a GIF in env={env!r}: {message}") from error
        return GifResult(error_message=message)


def _record_episode(policy: Agent, instance: EnvInstance) -> bytes:
    env = instance.env
    if env.render_mode != "rgb_array":
        raise InputError(f'render_mode must be "rgb_array", not {env.render_mode!r}.')
    env_fps = env.metadata.get("render_fps") or _TARGET_FPS
    frame_stride = max(1, round(env_fps / _TARGET_FPS))
    actor = policy.create_actor(rng=0)
    observation, info = instance.reset(seed=0)
    frames = [_capture_frame(env)]
    for step_count in range(1, _MAX_STEPS + 1):
        action = actor(observation, mask=info.get(MASK_KEY))
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated or step_count % frame_stride == 0:
            frames.append(_capture_frame(env))
        if terminated or truncated:
            break
    buffer, frame_milliseconds = io.BytesIO(), 1000 * frame_stride / env_fps
    frames[0].save(buffer, "GIF", save_all=True, append_images=frames[1:], duration=frame_milliseconds, loop=0)
    return buffer.getvalue()


def _capture_frame(env: gym.Env) -> Image.Image:
    pixels: Any = env.render()
    image = Image.fromarray(pixels)
    image.thumbnail(_MAX_FRAME_SIZE)
    return image.convert("RGB").quantize(64, Image.Quantize.FASTOCTREE)
