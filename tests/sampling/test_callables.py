"""Plain callables and `Rule`s as policies: hidden state, randomness and invalid actions."""

import itertools
import random
from functools import partial

import gymnasium as gym
import jax
import numpy as np
import pytest
from checks import is_within_tolerance
from hypothesis import given
from hypothesis import strategies as st
from operations import PI, Plant
from problems import as_gymnasium

import rpgrad
from rpgrad.sampling.callables import compute_flat_action
from rpgrad.spaces import Layout, Spaces

TRANSITION_PROBABILITIES = np.random.default_rng(0).dirichlet(np.ones(7), (7, 3))
REWARDS = np.random.default_rng(1).normal(1, 1, (7, 3))
MDP, GAMMA = rpgrad.TabularMDP(TRANSITION_PROBABILITIES, REWARDS), 0.7
ON_BOTH_ENV_TYPES = pytest.mark.parametrize("env", [MDP, as_gymnasium(MDP)], ids=["compiled", "host"])
STATE_SUM = 0
RNG = np.random.default_rng(0)


def compute_exact_value(action_probabilities):
    transition_matrix = np.einsum("sa,sat->st", action_probabilities, TRANSITION_PROBABILITIES)
    return np.linalg.solve(np.eye(7) - GAMMA * transition_matrix, (action_probabilities * REWARDS).sum(axis=1))[0]


class Accumulator:
    total = 0

    def __call__(self, state):
        self.total += int(state)
        return self.total % 3


def make_closure_state_rule():
    previous_state = 0

    def select_action(state):
        nonlocal previous_state
        action, previous_state = previous_state % 3, state
        return action

    return select_action


def act_with_global_state(state):
    global STATE_SUM
    STATE_SUM += int(state)
    return STATE_SUM % 3


def act_with_default_argument_state(state, visited_states=[]):  # noqa: B006
    visited_states.append(state)
    return len(visited_states) % 3


def make_latch_rule(threshold):
    call_indices = itertools.count()
    return lambda state: int(next(call_indices) > threshold)


def make_hysteresis_rule():
    is_on = np.zeros(1, int)

    def select_action(state):
        is_on[0] = 1 if state >= 4 else 0 if state <= 2 else is_on[0]
        return is_on[0]

    return select_action


def make_random_stateful_rule():
    accumulator = Accumulator()
    return lambda state: (accumulator(state) + (RNG.random() < 0.5)) % 3


HIDDEN_STATE_FACTORIES = {
    "attribute": Accumulator,
    "closure": make_closure_state_rule,
    "global": lambda: act_with_global_state,
    "default": lambda: act_with_default_argument_state,
    "latch": partial(make_latch_rule, 500),
    "hysteresis": make_hysteresis_rule,
    "random": make_random_stateful_rule,
    "shared by a Rule": lambda: rpgrad.Rule(lambda: act_with_global_state),
    "one instance in a Rule": lambda: rpgrad.Rule(lambda instance=Accumulator(): instance),  # noqa: B008
}


@ON_BOTH_ENV_TYPES
@pytest.mark.parametrize("rule_name", HIDDEN_STATE_FACTORIES)
def test_hidden_state_is_rejected(env, rule_name):
    with pytest.raises(rpgrad.InputError, match=r"hidden state.*rpgrad\.Rule"):
        rpgrad.evaluate(env, HIDDEN_STATE_FACTORIES[rule_name](), GAMMA, rollouts=60)


@ON_BOTH_ENV_TYPES
def test_logging_rule_matches_pure_rule(env):
    visited_states = []

    def act_and_log(state):
        visited_states.append(state)
        return state % 3

    value = rpgrad.evaluate(env, act_and_log, GAMMA, rollouts=200)
    assert value == rpgrad.evaluate(env, lambda state: state % 3, GAMMA, rollouts=200)
    assert is_within_tolerance(value, compute_exact_value(np.eye(3)[np.arange(7) % 3]))
    assert len(visited_states) >= value.steps and all(state in MDP.observation_space for state in visited_states)


def make_jax_key_rule():
    key = jax.random.key(0)

    def select_action(state):
        nonlocal key
        key, action = sample_action(key)
        return action

    sample_action = jax.jit(lambda key: (jax.random.fold_in(key, 0), jax.random.randint(key, (), 0, 3)))
    return select_action


def add_call_log(rule):
    calls = []
    return lambda state: calls.append(state) or rule(state)


RANDOM_RULE_FACTORIES = {
    "numpy": lambda: add_call_log(lambda state: np.random.randint(3)),
    "python": lambda: add_call_log(lambda state: random.randrange(3)),
    "generator": lambda: add_call_log(lambda state: RNG.integers(3)),
    "space": lambda: add_call_log(partial(lambda space, state: space.sample(), gym.spaces.Discrete(3))),
    "in a Rule": lambda: rpgrad.Rule(lambda: lambda state: RNG.integers(3)),
}


@ON_BOTH_ENV_TYPES
@pytest.mark.parametrize("rule_name", RANDOM_RULE_FACTORIES)
def test_random_rule_has_exact_value_and_is_reproducible(env, rule_name):
    value = rpgrad.evaluate(env, RANDOM_RULE_FACTORIES[rule_name](), GAMMA, rollouts=50)
    assert is_within_tolerance(value, compute_exact_value(np.full((7, 3), 1 / 3)))
    assert value == rpgrad.evaluate(env, RANDOM_RULE_FACTORIES[rule_name](), GAMMA, rollouts=50)


def test_unreplayable_randomness_is_not_reported_as_hidden_state():
    for rule in (lambda state: np.random.default_rng().integers(3), make_jax_key_rule()):
        assert rpgrad.evaluate(as_gymnasium(MDP), rule, GAMMA, rollouts=30).stderr > 0


@pytest.mark.parametrize("convert_env", [lambda env: env, as_gymnasium], ids=["compiled", "host"])
def test_each_rollout_gets_new_rule_instance(convert_env):
    def make_first_step_rule():
        step_indices = itertools.count()
        return lambda state: next(step_indices) == 0

    env = convert_env(rpgrad.TabularMDP(np.ones((1, 2, 1)), [[0.0, 1.0]]))
    assert rpgrad.evaluate(env, rpgrad.Rule(make_first_step_rule), GAMMA, 300).mean == pytest.approx(1)


def test_pi_controller_has_exact_value():
    value = rpgrad.evaluate(Plant, rpgrad.Rule(PI, kp=1.0, ki=0.6), 0.9, rollouts=300)
    assert is_within_tolerance(value, Plant.compute_exact_value(1.0, 0.6, 0.9))
    assert not is_within_tolerance(value, Plant.compute_exact_value(1.6, 0.0, 0.9))
    with pytest.raises(rpgrad.InputError, match="hidden state"):
        rpgrad.evaluate(Plant, PI(1.0, 0.3), 0.9, rollouts=10)


def test_class_is_equivalent_to_its_rule():
    assert rpgrad.evaluate(MDP, Accumulator, GAMMA, 20) == rpgrad.evaluate(MDP, rpgrad.Rule(Accumulator), GAMMA, 20)


@ON_BOTH_ENV_TYPES
@pytest.mark.parametrize("action", [3, -1, 0.5, np.nan, None, "1", [0, 1]])
def test_action_outside_discrete_space_is_rejected(env, action):
    with pytest.raises(rpgrad.InputError, match="The policy returned"):
        rpgrad.evaluate(env, lambda state: action, GAMMA, rollouts=2)


def test_masked_action_is_rejected():
    masked_mdp = rpgrad.TabularMDP(TRANSITION_PROBABILITIES, np.where(np.arange(3) == 1, -np.inf, REWARDS))
    for env in (masked_mdp, as_gymnasium(masked_mdp)):
        with pytest.raises(rpgrad.InputError, match=r"returned 1 on 0, but the env's action mask forbids"):
            rpgrad.evaluate(env, lambda state: 1, GAMMA, rollouts=2)
        assert rpgrad.evaluate(env, lambda state: 2, GAMMA, rollouts=2).steps


def test_rule_errors_are_attributed_to_rule():
    with pytest.raises(rpgrad.RunError, match=r"policy returned nan.*not finite"):
        rpgrad.evaluate(Plant, lambda error: np.nan, GAMMA, rollouts=2)
    with pytest.raises(rpgrad.RunError, match="policy raised ZeroDivisionError"):
        rpgrad.evaluate(Plant, lambda error: 1 / 0, GAMMA, rollouts=2)
    with pytest.raises(rpgrad.InputError, match="cannot be built"):
        rpgrad.evaluate(Plant, PI, GAMMA, rollouts=2)


@pytest.mark.parametrize("env", [Plant, "rpgrad/LQG"])
def test_mutating_observation_does_not_affect_env(env):
    def act_and_mutate(observation):
        observation *= -0.5
        return observation[:1]

    expected = rpgrad.evaluate(env, lambda observation: -0.5 * observation[:1], GAMMA, rollouts=10)
    assert rpgrad.evaluate(env, act_and_mutate, GAMMA, rollouts=10) == expected


@given(st.floats(allow_nan=False), st.floats(allow_nan=False), st.integers(-1, 1))
def test_converted_action_is_always_in_action_space(level, count, choice):
    space = gym.spaces.Dict(
        level=gym.spaces.Box(0.1, 0.7, (1,)),
        count=gym.spaces.Box(-3, 9, (1,), int),
        choice=gym.spaces.Discrete(3, start=-1),
    )
    spaces = Spaces(Layout.from_space(space), Layout.from_space(space))
    policy_output = {"level": level, "count": count, "choice": choice}
    action = spaces.action.unflatten(compute_flat_action(spaces, lambda _: policy_output, 0))
    assert action in space and action["choice"] == choice and action["count"] == np.clip(np.round(count), -3, 9)


@ON_BOTH_ENV_TYPES
def test_bound_act_method_equals_deterministic_policy(env):
    logits = np.random.default_rng(1).normal(size=(7, 3))
    spaces = Spaces(Layout.from_space(MDP.observation_space), Layout.from_space(MDP.action_space))
    agent = rpgrad.Agent.from_module(rpgrad.TabularPolicy(logits), spaces, deterministic=True)
    value = rpgrad.evaluate(env, agent.act, GAMMA, rollouts=50)
    assert value == rpgrad.evaluate(env, agent, GAMMA, rollouts=50, deterministic=True)
    assert value == rpgrad.evaluate(env, lambda state: agent.act(state), GAMMA, rollouts=50)


def test_rule_that_reuses_its_output_buffer_gets_the_same_value():
    buffer = np.zeros(1, np.float32)

    def write_to_buffer(observation):
        return np.multiply(observation[2:], -0.5, out=buffer)

    expected = rpgrad.evaluate("rpgrad/Pendulum", lambda observation: -0.5 * observation[2:], 0.5, rollouts=10)
    assert rpgrad.evaluate("rpgrad/Pendulum", write_to_buffer, 0.5, rollouts=10) == expected


def test_rule_with_a_call_counter_may_draw_from_the_global_generator():
    calls = []

    def draw_torque(observation):
        calls.append(None)
        return np.random.uniform(-2, 2)

    first, second = (rpgrad.evaluate("rpgrad/Pendulum", draw_torque, 0.5, rollouts=10) for _ in range(2))
    assert first == second
