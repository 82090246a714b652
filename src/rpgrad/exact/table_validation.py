"""A comparison of a Gymnasium env's table `P` with samples of its `reset` and `step`."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from rpgrad.envs.outcomes import Outcomes
from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import InputError
from rpgrad.spaces import MASK_KEY

_STEP_COUNT = 5_000
_MAX_EPISODE_LENGTH = 1_000
_FALSE_ALARM_PROBABILITY = 1e-7
_MAX_Z_SCORE = 7
_MIN_SAMPLE_COUNT = 30  # for the normal approximation
_REWARD_TOLERANCE = 1e-6  # relative, for a reward that `step` rounds to float32

type _Pair = tuple[int, int]
type _Comparisons = dict[str, tuple[dict[int, float], Counter[int]]]
"""For each call, the probability and the observed count of each state that it may return."""


class _Sample(NamedTuple):
    successor: int
    reward: float


def validate_table(name: str, env: Any, mdp: TabularMDP, outcomes: Outcomes, initial_states: list[int]) -> None:
    """Raise `InputError` if `env` contradicts `mdp`, whose last state stands for termination.

    `outcomes` are the entries of `P`, sorted by state and action, and `initial_states` are samples of `reset`.
    """
    try:
        start_distribution = dict(zip(mdp.start_states.tolist(), mdp.start[mdp.start_states], strict=True))
        _check_frequencies(mdp, {"reset": (start_distribution, Counter(initial_states))})
        samples_by_pair = _sample_steps(env, mdp)
        _check_transitions(mdp, outcomes, samples_by_pair)
        _check_rewards(mdp, outcomes, samples_by_pair)
    except NotImplementedError:
        return  # an env without `step` is defined by its table
    except InputError as error:
        raise InputError(f"The table of {name} (P and initial_state_distrib) does not describe it: {error}") from None


def _sample_steps(env: Any, mdp: TabularMDP) -> dict[_Pair, list[_Sample]]:
    """Take `_STEP_COUNT` steps, each with the least-tried action of its state, which explores faster than chance."""
    states, actions, terminal_state = mdp.ids.states, mdp.ids.actions, len(mdp.terminal) - 1
    samples_by_pair, rng = defaultdict(list), np.random.default_rng(0)
    priorities = np.where(mdp.allowed, rng.random(mdp.allowed.shape), np.inf)
    state, episode_length = terminal_state, 0
    for step_index in range(_STEP_COUNT):
        if mdp.terminal[state] or episode_length >= _MAX_EPISODE_LENGTH:
            observation, info = env.reset(seed=step_index)
            state, episode_length = _find_state(mdp, observation), 0
            if mdp.terminal[state]:
                continue
        if MASK_KEY in info and not np.array_equal(info[MASK_KEY], mdp.allowed[state]):
            raise InputError(f"in state {states[state]!r}, {MASK_KEY} in info differs from the actions of the table.")
        action = int(priorities[state].argmin())
        priorities[state, action] += 0.5 + rng.random()
        observation, reward, terminated, truncated, info = env.step(actions[action])
        successor = terminal_state if terminated else _find_state(mdp, observation)
        samples_by_pair[state, action].append(_Sample(successor, float(np.asarray(reward).item())))
        state, episode_length = terminal_state if truncated else successor, episode_length + 1
    return samples_by_pair


def _find_state(mdp: TabularMDP, observation: Any) -> int:
    if not 0 <= (state := np.asarray(observation).item() - mdp.ids.states[0]) < len(mdp.terminal) - 1:
        raise InputError(f"the observation {observation!r} is not one of its states.")
    return int(state)


def _get_listed_outcomes(outcomes: Outcomes, pairs: list[_Pair], action_count: int) -> list[Outcomes]:
    keys = outcomes.state * action_count + outcomes.action
    bounds = [np.searchsorted(keys, state * action_count + action + np.arange(2)) for state, action in pairs]
    return [Outcomes(*(column[first:last] for column in outcomes)) for first, last in bounds]


def _check_transitions(mdp: TabularMDP, outcomes: Outcomes, samples_by_pair: dict[_Pair, list[_Sample]]) -> None:
    # Entering an absorbing state with no reward is equivalent to termination, and envs report either.
    states = np.arange(len(mdp.terminal))
    is_exit = (outcomes.reward == 0) & ((outcomes.successor == outcomes.state) | mdp.terminal[outcomes.successor])
    representatives = np.where(np.isin(states, outcomes.state[~is_exit]), states, states[-1]).tolist()
    listed_outcomes = _get_listed_outcomes(outcomes, list(samples_by_pair), len(mdp.ids.actions))
    comparisons: _Comparisons = {}
    for (pair, samples), listed in zip(samples_by_pair.items(), listed_outcomes, strict=True):
        distribution: dict[int, float] = defaultdict(float)
        for successor, probability in zip(listed.successor, listed.probability / listed.probability.sum(), strict=True):
            distribution[representatives[successor]] += probability
        counts = Counter(representatives[sample.successor] for sample in samples)
        comparisons[f"step from {mdp.ids.format_pair(*pair)},"] = distribution, counts
    _check_frequencies(mdp, comparisons)


def _check_frequencies(mdp: TabularMDP, comparisons: _Comparisons) -> None:
    """Test the counts of the states that each call returned against their probabilities."""
    rows = [
        (call, state, counts[state], counts.total(), min(distribution.get(state, 0.0), 1.0))
        for call, (distribution, counts) in comparisons.items()
        for state in distribution.keys() | counts.keys()
    ]
    if not rows:
        return
    calls, states, *columns = zip(*rows, strict=True)
    counts, totals, probabilities = map(np.array, columns)
    from scipy import special  # slow to import

    p_values = np.minimum(special.bdtr(counts, totals, probabilities), special.bdtrc(counts - 1, totals, probabilities))
    if p_values[index := p_values.argmin()] < _FALSE_ALARM_PROBABILITY / len(rows):
        raise InputError(
            f"{calls[index]} led to the state {mdp.ids.states[states[index]]!r} in {counts[index]} of {totals[index]} "
            f"calls, but the table gives that the probability {probabilities[index]:.4g}."
        )
    # In a large table each pair has few samples, so also pool the counts of the most likely outcomes.
    modes = [(max(table, key=table.__getitem__), table, counts) for table, counts in comparisons.values()]
    observed = sum(counts[mode] for mode, _, counts in modes)
    expected = sum(counts.total() * table[mode] for mode, table, counts in modes)
    variance = sum(counts.total() * table[mode] * (1 - table[mode]) for mode, table, counts in modes)
    if abs(observed - expected) > _MAX_Z_SCORE * np.sqrt(variance + 1):
        raise InputError(f"the most likely outcomes occurred {observed} times, but the table predicts {expected:.0f}.")


def _check_rewards(mdp: TabularMDP, outcomes: Outcomes, samples_by_pair: dict[_Pair, list[_Sample]]) -> None:
    """Compare the rewards exactly or, where `P` may list the mean of a random reward, by their mean."""
    has_reward_noise = any(
        len(set(samples)) > len({sample.successor for sample in samples}) for samples in samples_by_pair.values()
    )
    listed_outcomes = _get_listed_outcomes(outcomes, list(samples_by_pair), len(mdp.ids.actions))
    pooled_errors, is_every_reward_listed = [], True
    for (pair, samples), listed in zip(samples_by_pair.items(), listed_outcomes, strict=True):
        rewards = np.array([sample.reward for sample in samples])
        is_listed = np.isclose(rewards[:, None], listed.reward, _REWARD_TOLERANCE, 0).any(axis=1).all()
        may_be_mean = has_reward_noise or (len(listed.reward) > 1 and not np.ptp(listed.reward))
        errors = rewards - mdp.mean_rewards[pair]
        # The sample variance of a rare reward is often 0, so it is bounded below by that of the listed rewards.
        listed_variance = np.average((listed.reward - mdp.mean_rewards[pair]) ** 2, weights=listed.probability)
        pooled_errors += errors.tolist()
        is_every_reward_listed &= is_listed
        if not (is_listed or may_be_mean) or (np.ptp(errors) and _has_nonzero_mean(errors, listed_variance)):
            raise InputError(
                f"step from {mdp.ids.format_pair(*pair)}, returned a mean reward of {rewards.mean():.6g} in "
                f"{len(rewards)} calls, but P lists the rewards {np.unique(listed.reward).tolist()}. "
                "List each possible reward as an outcome."
            )
    if not is_every_reward_listed and _has_nonzero_mean(np.array(pooled_errors)):
        raise InputError(f"the rewards of step differ from those in P by {np.mean(pooled_errors):.6g} on average.")


def _has_nonzero_mean(errors: np.ndarray, min_variance: float = 0.0) -> bool:
    if len(errors) < _MIN_SAMPLE_COUNT:
        return False
    return not errors.mean() ** 2 * len(errors) <= _MAX_Z_SCORE**2 * max(errors.var(), min_variance)
