"""The compiled step of each problem, compared with its transition table."""

import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import as_gymnasium, make_queue_mdp, make_random_mdp
from scipy import sparse, stats

from rpgrad.envs.inventory import PerishableInventory
from rpgrad.envs.lqg import LQG
from rpgrad.envs.outcomes import Outcomes
from rpgrad.envs.queues import AdmissionQueue, RoutingQueues
from rpgrad.envs.replacement import MachineReplacement
from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import InputError
from rpgrad.exact.solve import gap, solve

SAMPLE_COUNT = 20_000
SELF_LOOPS = np.eye(2)[:, None]


def get_successor_probabilities(mdp, state, action):
    transitions = sparse.csr_array((mdp.probabilities, mdp.successors, mdp.outcome_distributions.offsets))
    return transitions[[state * mdp.allowed.shape[1] + action]].toarray()[0]


def matches_distribution(samples, probabilities):
    """Return whether the count of each value in `samples` is in its exact binomial interval, at the level 1e-5."""
    low, high = stats.binom.interval(1 - 1e-5, len(samples), probabilities.clip(0, 1))
    counts = np.bincount(samples, minlength=len(probabilities))
    return bool(np.all((low <= counts) & (counts <= high)))


def create_step_sampler(env):
    keys = jax.random.split(jax.random.key(0), SAMPLE_COUNT)
    batched_step = jax.jit(jax.vmap(env.step, (None, None, 0)))
    return lambda state, action: jax.device_get(batched_step(state, action, keys))


def test_compiled_and_gymnasium_steps_match_transition_probabilities():
    mdp = make_random_mdp(0)
    sample_steps, gymnasium_env = create_step_sampler(mdp), as_gymnasium(mdp)()
    for state, action in np.ndindex(7, 3):
        result = sample_steps(state, action)
        assert matches_distribution(result.state, get_successor_probabilities(mdp, state, action))
        assert not matches_distribution(result.state, get_successor_probabilities(mdp, state, (action + 1) % 3))
        np.testing.assert_allclose(result.reward, mdp.mean_rewards[state, action], rtol=1e-6)
    gymnasium_env.reset(seed=0)
    trajectory = np.array([gymnasium_env.step(1)[0] for _ in range(SAMPLE_COUNT)])
    assert matches_distribution(trajectory[1:][trajectory[:-1] == 2], get_successor_probabilities(mdp, 2, 1))


def test_initial_states_masks_and_termination_match_outcomes():
    outcomes = Outcomes([0, 0, 0, 1], [1, 1, 1, 0], [2, 1, 1, 1], [0.5, 0.125, 0.375, 1], [1, 8, 0, 0])
    mdp = TabularMDP(outcomes, start=[0.3, 0, 0.7])
    assert matches_distribution(jax.vmap(mdp.reset)(jax.random.split(jax.random.key(0), SAMPLE_COUNT)), mdp.start)
    assert mdp.action_mask(0).tolist() == [False, True]
    assert make_queue_mdp().action_mask(0) is None
    sample_steps = create_step_sampler(mdp)
    assert set(zip(*sample_steps(0, 1)[:3], strict=True)) == {(1, 2, False), (2, 1, True)}
    assert set(zip(*sample_steps(2, 0)[:3], strict=True)) == {(2, 0, True)}
    assert np.isnan(sample_steps(0, 0).reward).all()


ARRAY_FORMATS = {
    "dense": np.asarray,
    "three axes": sparse.coo_array,
    "stacked": lambda array: sparse.csr_matrix(array.reshape(-1, len(array))),
    "list": lambda array: [sparse.csc_array(matrix) for matrix in array.swapaxes(0, 1)],
}


@pytest.mark.parametrize("convert_array", ARRAY_FORMATS.values(), ids=ARRAY_FORMATS)
@given(st.integers(0, 1000), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_array_formats_give_the_same_table(convert_array, seed, state_count, action_count, has_outcome_rewards):
    rng, shape = np.random.default_rng(seed), (state_count, action_count, state_count)
    transitions = rng.multinomial(4, np.ones(state_count) / state_count, shape[:2]) / 4
    rewards = rng.integers(-2, 3, shape if has_outcome_rewards else shape[:2]).astype(float)
    expected_rewards = (transitions * rewards.reshape(*shape[:2], -1)).sum(axis=2)
    allowed = (rng.random(shape[:2]) < 0.7) | (np.arange(action_count) == 0)
    rewards[~allowed] = -np.inf
    mdp = TabularMDP(convert_array(transitions), convert_array(rewards) if has_outcome_rewards else rewards)
    assert mdp.allowed.tolist() == allowed.tolist()
    assert mdp.mean_rewards[allowed] == pytest.approx(expected_rewards[allowed])
    for state, action in np.argwhere(allowed):
        probabilities = get_successor_probabilities(mdp, state, action)
        assert probabilities.tolist() == transitions[state, action, : len(probabilities)].tolist()


@pytest.mark.parametrize("convert_array", ARRAY_FORMATS.values(), ids=ARRAY_FORMATS)
@pytest.mark.parametrize("has_transitions", [False, True])
@pytest.mark.parametrize("reward", [-np.inf, np.nan])
def test_state_with_no_finite_reward_is_rejected_unless_it_is_terminal(convert_array, has_transitions, reward):
    transitions = convert_array(np.array([np.eye(2), [[0, has_transitions]] * 2]))
    rewards = np.array([[-1, -2], [reward, reward]])
    for arguments in {}, {"allowed": [[True, True], [True, False]]}:
        with pytest.raises(InputError, match="state 1"):
            TabularMDP(transitions, rewards, **arguments)
    with pytest.raises(InputError, match="state 1"):
        TabularMDP(transitions, convert_array(rewards[..., None].repeat(2, axis=2)))
    for arguments in {"terminal": [1]}, {"allowed": [[True, True], [False, False]]}:
        assert solve(TabularMDP(transitions, rewards, **arguments), 0.9).value == pytest.approx(-2)


def test_tables_of_equal_shape_have_equal_pytree_structure():
    assert jax.tree.structure(make_random_mdp(0)) == jax.tree.structure(make_random_mdp(1))
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(make_random_mdp(0)))


def test_lqg_steps_have_expected_mean_and_covariance():
    env = LQG(noise=[[1, 0.5], [0.5, 0.25]])
    result = create_step_sampler(env)(np.array([1.0, 2.0]), np.array([-2.0]))
    np.testing.assert_allclose(result.state.mean(axis=0), [1.3, 0.6], atol=4 / SAMPLE_COUNT**0.5)
    np.testing.assert_allclose(np.cov(result.state.T), env.noise, rtol=4 * (2 / SAMPLE_COUNT) ** 0.5)
    np.testing.assert_allclose(result.reward, -7)


@pytest.mark.parametrize(
    "env",
    [
        PerishableInventory(),
        PerishableInventory(shelf_life=3, lead_time=2, issuing="fifo", max_order=3),
        AdmissionQueue(capacity=2),
        RoutingQueues(capacity=2),
        MachineReplacement(),
    ],
    ids=lambda env: type(env).__name__,
)
def test_builtin_step_matches_its_table(env):
    mdp, observations = env.table()
    sample_steps, rng = create_step_sampler(env), np.random.default_rng(0)
    assert mdp.start @ observations == pytest.approx(np.asarray(env.reset(jax.random.key(0))))
    assert all(env.observation_space.contains(observation) for observation in observations)
    for state, action in rng.integers(mdp.allowed.shape, size=(12, 2)):
        result = sample_steps(observations[state], action)
        assert matches_distribution(
            np.ravel_multi_index(result.state.T, observations[-1] + 1), get_successor_probabilities(mdp, state, action)
        )
        error = abs(result.reward.mean(dtype=float) - mdp.mean_rewards[state, action])
        assert error <= 4.5 * result.reward.std() / SAMPLE_COUNT**0.5 + 1e-4


@pytest.mark.parametrize(
    ("env", "state", "action", "event", "expected_state", "reward"),
    [
        (PerishableInventory(3, 2, "lifo"), [5, 1, 2, 4], 6, 4, [6, 5, 0, 0], -(18 + 7 * 3)),
        (PerishableInventory(3, 2, "fifo"), [5, 1, 2, 4], 6, 5, [6, 5, 1, 1], -(18 + 2)),
        (PerishableInventory(2, 0, "fifo"), [1], 2, 5, [0], -(6 + 5 * 2)),
        (AdmissionQueue(), [3, 2], 1, 0, [3, 0], 8 - 1),
        (AdmissionQueue(), [20, 3], 1, 1, [20, 1], -5),
        (RoutingQueues(), [10, 0, 1], 0, 3, [10, 0, 1], -111),
        (RoutingQueues(), [2, 0, 1], 1, 3, [2, 1, 1], -3),
        (RoutingQueues(), [2, 0, 1], 1, 0, [1, 0, 1], -3),
        (MachineReplacement(), [10], 1, 2, [2], -30),
        (MachineReplacement(), [14], 0, 2, [15], -64.2),
    ],
)
def test_advance_returns_expected_state_and_reward(env, state, action, event, expected_state, reward):
    result = env.advance(np.array(state), np.array(action), np.array(event), np)
    assert (result.state.tolist(), result.reward) == (expected_state, pytest.approx(reward))


@pytest.mark.parametrize("env", [PerishableInventory, AdmissionQueue, RoutingQueues, MachineReplacement])
def test_default_rule_is_suboptimal_but_better_than_random_policy(env):
    rng, action_count = np.random.default_rng(0), env().action_count
    random_policy_gap = gap(env, lambda observation: rng.integers(action_count), 0.99)
    assert 5 < gap(env, pickle.loads(pickle.dumps(env().rule())), 0.99).percent < random_policy_gap.percent


def test_tuned_thresholds_are_optimal():
    assert gap(MachineReplacement, MachineReplacement().rule(11), 0.99).gap < 1e-9
    assert gap(AdmissionQueue, AdmissionQueue().rule([2, 6, 20]), 0.99).gap < 1e-9


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: TabularMDP(np.eye(2), [0, 0]), "transitions must have the shape"),
        (lambda: TabularMDP(SELF_LOOPS, [0, 0]), "rewards must have the shape"),
        (lambda: TabularMDP(SELF_LOOPS), "rewards must be"),
        (lambda: TabularMDP([[[1, 0]], [[1]]], [[0], [0]]), "rectangular"),
        (lambda: TabularMDP([[[1, 0]], [[0, 0]]], [[0], [0]]), "state 1, action 0 sum to 0,"),
        (lambda: TabularMDP([[[2, -1]], [[0, 1]]], [[0], [0]]), "state 0, action 0 has the probability -1"),
        (lambda: TabularMDP(SELF_LOOPS, [[0], [np.nan]]), "state 1, action 0 has the reward nan"),
        (lambda: TabularMDP(SELF_LOOPS, [[0], [0]], start=2), "start must be"),
        (lambda: TabularMDP(SELF_LOOPS, [[0], [0]], start=[0.5, 0.6]), "start must be"),
        (lambda: TabularMDP(SELF_LOOPS, [[0], [0]], terminal=[2]), "terminal must be"),
        (lambda: TabularMDP(SELF_LOOPS, [[0], [0]], terminal=[0, 1]), "nothing to decide"),
        (lambda: TabularMDP(Outcomes([0], [0], [-1], [1], [0])), "successor"),
        (lambda: TabularMDP(Outcomes([0], [0], [2e9], [1], [0])), "limit"),
        (lambda: TabularMDP(Outcomes([0], [0], [1.5e8], [1], [0])), "terminal state, which exceeds the limit"),
        (lambda: TabularMDP(sparse.coo_array((10**10, 10**5)), [0]), "limit of 200,000,000 pairs"),
        (lambda: TabularMDP([sparse.eye_array(2), sparse.eye_array(3)], [0]), "one .* matrix for each action"),
        (lambda: TabularMDP(sparse.eye_array(3, 2), [0]), "transitions must have the shape"),
        (lambda: TabularMDP([sparse.diags_array([1.0, 0])], [[0], [1]]), "state 1, action 0 sum to 0,"),
        (lambda: TabularMDP(Outcomes([0, 1], [0, 0], [1, 1], [1, 1], [0, -np.inf])), "state 1, action 0 .* -inf"),
        (lambda: LQG(B=[1, 2]), "n × m"),
        (lambda: LQG(noise=-1), "negative eigenvalue"),
        (lambda: PerishableInventory(issuing="filo"), "issuing"),
        (lambda: PerishableInventory(shelf_life=0), "shelf_life"),
        (lambda: PerishableInventory(waste_cost=-1), "waste_cost"),
        (lambda: AdmissionQueue(fees=[1]), "fees"),
        (lambda: RoutingQueues(0, [0, 0]), "is 0"),
        (lambda: MachineReplacement(wear=[0.5, 0.4]), "sum to 0.9"),
    ],
)
def test_invalid_argument_error_names_the_cause(make_env, message):
    with pytest.raises(InputError, match=message):
        make_env()
