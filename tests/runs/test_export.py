"""Stored and ONNX-exported policies select the same actions as `Agent.act`."""

import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from stored_runs import FIXTURE_DIRECTORY
from tensorboardX.proto.event_pb2 import Event

import rpgrad
from rpgrad.policies.agent import MIN_UNIFORM
from rpgrad.policies.network import Network
from rpgrad.policies.normaliser import Normaliser
from rpgrad.runs.export.families import HEAD_BUILDERS
from rpgrad.runs.part_names import format_part_name
from rpgrad.runs.storage.policy import POLICY_FAMILIES, pack_policy, unpack_policy
from rpgrad.runs.storage.trees import PackedTree
from rpgrad.spaces import Layout, Spaces

VECTOR = Box(-3, 3, (3,))
NEAR_1000 = Box(999.99, 1000.01, (2,))
ASYMMETRIC = Box(np.float32([10, -1]), np.float32([30, 0.5]))
UNBOUNDED = Box(np.float32([-np.inf, 0, 2]), np.float32([np.inf, np.inf, 2]))
MULTI_DISCRETE = MultiDiscrete([[13, 13], [9, 8]], start=[[0, -2], [1, 0]])
NESTED = Dict(z=Discrete(3, start=-1), a=Tuple([Box(0, 255, (2, 2), np.uint8), MultiBinary(2)]), m=Box(-1, 1, ()))
MIXED = Dict(order=MultiDiscrete([4, 3]), price=Box(0.1, 0.7, (2,), np.float64))
CASES = {
    "normalised, asymmetric bounds": (NEAR_1000, ASYMMETRIC, {}),
    "truncated": (VECTOR, ASYMMETRIC, {"distribution": "truncated", "activation": "softmax"}),
    "linear, infinite and degenerate bounds": (VECTOR, UNBOUNDED, {"hidden": ()}),
    "integer Box": (VECTOR, Box(-3, 7, (2,), np.int32), {"activation": "relu"}),
    "offset": (Discrete(9, start=-4), Discrete(3, start=-1), {}),
    "one option": (VECTOR, Discrete(1, start=2), {}),
    "multi-discrete": (MULTI_DISCRETE, MULTI_DISCRETE, {}),
    "nested": (NESTED, NESTED, {}),
    "output frame": (VECTOR, ASYMMETRIC, {"frame": ((0.2, 0.5), (-0.1, 0.3))}),
    "ordinal": (VECTOR, MIXED, {"ordinal": True, "frame": ((0, 1), (0, 0.5), (1.5, 2), (1, 1))}),
    "ordinal multi-discrete": (NESTED, MULTI_DISCRETE, {"ordinal": True, "frame": ((6, 3),) * 4, "hidden": ()}),
    "ordinal, masked": (VECTOR, Discrete(7), {"ordinal": True, "frame": ((3, 3),), "masked": True}),
    "masked": (VECTOR, MIXED, {"masked": True}),
    "mask in the observation": (Dict(x=VECTOR, action_mask=MultiBinary(9)), Discrete(9), {"masked": True}),
    "mask in the observation, declared order": (
        Dict(x=VECTOR, action_mask=Dict(a=MultiBinary(20), z=MultiBinary(21))),
        Dict(z=Discrete(21), a=Discrete(20)),
        {"masked": True},
    ),
    "ternary mask in the observation": (
        Dict(x=VECTOR, action_mask=MultiDiscrete([3] * 4)),
        MultiBinary(4),
        {"masked": True},
    ),
    "masked, declared order": (VECTOR, Dict(z=Discrete(4), a=Discrete(4)), {"masked": True}),
    "tabular": (Discrete(9, start=1), Discrete(4, start=5), {"module_type": rpgrad.TabularPolicy}),
    "tabular, masked": (Discrete(9), Discrete(4), {"module_type": rpgrad.TabularPolicy, "masked": True}),
    "linear Gaussian": (VECTOR, Box(-np.inf, np.inf, (2,)), {"module_type": rpgrad.LinearGaussianPolicy}),
}


def create_random_policy(observation_space, action_space, module_type=None, masked=False, frame=(), **network_options):
    """Return a policy with random parameters, and the sampled observations that its normaliser is fitted to."""
    rng = np.random.default_rng(0)
    spaces = Spaces(Layout.from_space(observation_space), Layout.from_space(action_space), masked)
    if module_type is None:
        module = replace(Network.initialise(spaces, rng, **{"hidden": (8, 8), **network_options}), frame=frame)
    elif module_type is rpgrad.TabularPolicy:
        module = module_type(np.zeros((observation_space.n, action_space.n)))
    else:
        module = module_type(np.zeros(action_space.shape + observation_space.shape))
    observation_space.seed(0)
    observations = [observation_space.sample() for _ in range(100)]
    flat_observations = np.array([spaces.observation.flatten(observation) for observation in observations])
    continuous_values = flat_observations[:, : spaces.observation.continuous_size]
    normaliser = Normaliser(continuous_values.mean(axis=0), continuous_values.std(axis=0))
    policy = rpgrad.Agent.from_module(module, spaces, normaliser, deterministic=True)
    return replace(policy, parameters=rng.normal(0, 0.5, len(policy.parameters)).astype("f")), observations


def create_onnx_session(source, model_path):
    rpgrad.export(source, onnx=model_path)
    onnx.checker.check_model(model_path, full_check=True)
    return onnxruntime.InferenceSession(model_path)


@pytest.mark.parametrize("deterministic", [True, False], ids=["deterministic", "sampled"])
@pytest.mark.parametrize("case", CASES)
def test_stored_and_exported_policy_matches_act(case, deterministic, tmp_path):
    observation_space, action_space, options = CASES[case]
    policy, observations = create_random_policy(observation_space, action_space, **options)
    policy, spaces = replace(policy, deterministic=deterministic), policy.spaces
    if spaces.mask_in_observation:
        observations = [
            observation
            for observation in observations
            if spaces.find_validation_error(spaces.flatten_observation(observation)) is None
        ]
    inputs = {
        format_part_name("observation", part): np.array(
            list(map(part.get_leaf, observations)), "i8" if part.categorical else "f"
        )
        for part in spaces.observation.parts
    }
    masks = [None] * len(observations)
    if spaces.masked and not spaces.mask_in_observation:
        rng = np.random.default_rng(1)
        coordinate_masks = [
            rng.permuted(np.tile(np.arange(option_count) < 2, (len(observations), 1)), axis=1)
            for option_count in spaces.action.option_counts
        ]
        masks = inputs["action_mask"] = np.hstack(coordinate_masks).astype(np.int8)
    data, arrays = pack_policy(policy)
    restored_policy = unpack_policy(PackedTree(json.loads(json.dumps(data)), arrays), spaces)
    assert (restored_policy.spec, restored_policy.numbers.tolist()) == (policy.spec, policy.numbers.tolist())

    session = create_onnx_session(restored_policy, tmp_path / "policy.onnx")
    if not deterministic:
        noise_shape = (len(observations), spaces.action.encoded_size)
        inputs["noise"] = np.random.default_rng(2).uniform(MIN_UNIFORM, 1 - MIN_UNIFORM, noise_shape).astype("f")
    rng = np.random.default_rng(2)
    actions = [
        policy.act(observation, mask=mask, rng=rng) for observation, mask in zip(observations, masks, strict=True)
    ]
    for part in spaces.action.parts:
        (actual,) = session.run([format_part_name("action", part)], inputs)
        expected = np.array(list(map(part.get_leaf, actions)))
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert len(np.unique(expected, axis=0)) > 1 or case == "one option"
        bound_widths = np.nan_to_num(np.ptp(part.bounds, axis=0), posinf=1).reshape(part.shape)
        assert (np.abs(actual.astype(float) - expected) <= (0 if part.is_integer else 1e-5 * bound_widths)).all()
        flat_actual = actual.reshape(len(actual), -1)
        assert ((part.bounds[0] <= flat_actual) & (flat_actual <= part.bounds[1])).all()


def test_every_policy_family_has_onnx_builder():
    assert set(POLICY_FAMILIES.values()) == set(HEAD_BUILDERS)


def test_complete_mask_table_is_embedded_in_model(tmp_path):
    policy, _ = create_random_policy(Discrete(4), Discrete(4), rpgrad.TabularPolicy, masked=True)
    session = create_onnx_session(replace(policy, allowed=np.eye(4, dtype=bool)[::-1]), tmp_path / "policy.onnx")
    inputs = {"observation": np.arange(4)}
    assert session.run(None, inputs)[0].tolist() == [3, 2, 1, 0]
    assert session.run(None, inputs | {"action_mask": np.eye(4, dtype=np.int8)})[0].tolist() == [0, 1, 2, 3]
    for state in (-1, 4):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {"observation": np.array([state])})


def test_exported_taxi_policy_respects_action_mask(tmp_path):
    rpgrad.train("Taxi-v4", gamma=0.9, steps=2000, score=False, out=tmp_path / "run")
    session = create_onnx_session(tmp_path / "run", tmp_path / "taxi.onnx")
    env = gym.make("Taxi-v4").unwrapped
    states = np.arange(500)
    masks = np.array([env.action_mask(state) for state in states])
    (actions,) = session.run(None, {"observation": states, "action_mask": masks})
    assert masks[states, actions].all()
    with pytest.raises(Exception, match="allows no action"):
        session.run(None, {"observation": states, "action_mask": 0 * masks})


def test_export_does_not_overwrite_run_files(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    for output_path in (tmp_path / "run.json", tmp_path / "checkpoint.npz", tmp_path):
        with pytest.raises(rpgrad.InputError, match=r"part of a run|not a file"):
            rpgrad.export(FIXTURE_DIRECTORY / "format-1", onnx=output_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_repeated_tensorboard_export_writes_each_value_once(tmp_path):
    run = rpgrad.load(FIXTURE_DIRECTORY / "format-1")
    for _ in range(2):
        rpgrad.export(run.folder, tensorboard=tmp_path)
    (data,) = [path.read_bytes() for path in tmp_path.iterdir()]
    points = []
    while data:  # a record is a length, a checksum, an event and a checksum
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12:end]), data[end + 4 :]
        points += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "value"]
    assert points == [(metrics["steps"], np.float32(metrics["value"])) for metrics in run.history]
