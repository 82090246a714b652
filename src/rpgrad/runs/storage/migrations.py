"""Conversions from each released run format to the next. They are applied on reading."""

from collections.abc import Callable
from typing import Any

FORMAT = 2

_FORMAT_1_INITIAL_POLICY_KEYS = {".fresh": ".is_untrained", ".steps": ".step_count"}
_FORMAT_1_LOOP_KEYS = {".truncated_at": ".truncation_step", ".terminates": ".has_terminated"}
_FORMAT_1_LEARNER_KEYS = {
    ".steps": ".step_count",
    ".updates": ".update_count",
    ".allowed": ".known_masks",
    ".critic.waves": ".critic.fourier_frequencies",
    ".critic.recent.rows": ".critic.recent_transitions.observations",
    ".critic.recent.is_step": ".critic.recent_transitions.is_step",
    ".critic.recent.rewards": ".critic.recent_transitions.rewards",
    ".critic.recent.discounts": ".critic.recent_transitions.discounts",
    ".critic.matrix": ".critic.lstd_matrix",
    ".critic.vector": ".critic.lstd_vector",
    ".critic.limits": ".critic.value_bounds",
    ".critic.level": ".critic.value_offset",
    ".critic.visits": ".critic.visit_counts",
    ".critic.rewards": ".critic.reward_sums",
    ".critic.pairs": ".critic.transition_indices",
    ".critic.flows": ".critic.discount_sums",
    ".update.lag": ".update.average_offset",
    ".update.first_entropy": ".update.initial_entropy",
    ".pace.steps_each": ".batch_schedule.mean_rollout_length",
    ".pace.agreement": ".batch_schedule.gradient_cosine",
    ".pace.shared": ".batch_schedule.shared_variance_fraction",
    ".pace.flat_costs": ".batch_schedule.flat_costs",
    ".plateau.exists": ".plateau.is_constant",
    ".plateau.batches": ".plateau.constant_batch_count",
    ".plateau.lessons": ".plateau.informative_batch_count",
    ".plateau.beaten": ".plateau.reward_exceeded",
}
_FORMAT_2_LOOP_DEFAULTS = {
    ".extremes": None,
    ".peak.mean": None,
    ".peak.variance": None,
    ".peak.peak_bound": None,
    ".peak.peak_variables": None,
    ".peak.peak_step": 0,
    ".peak.last_step": 0,
    ".start.variables": None,
    ".start.step_count": 0,
    ".previous_peak.variables": None,
    ".previous_peak.step_count": 0,
}


def migrate_checkpoint(data: dict[str, Any]) -> dict[str, Any]:
    """Convert the JSON member of a checkpoint to `FORMAT`.

    Each checkpoint has its own format number, since a resumed run keeps its older checkpoints.
    """
    for source_format in range(data.get("format", 1), FORMAT):
        data = _CHECKPOINT_MIGRATIONS[source_format](data)
    return data


def _migrate_format_1_checkpoint(data: dict[str, Any]) -> dict[str, Any]:
    def rename_key(key: str) -> str:
        if ".fresh" in data["state"]:  # start.npz
            return _FORMAT_1_INITIAL_POLICY_KEYS.get(key, key)
        return _FORMAT_1_LOOP_KEYS.get(key) or f".learner{_FORMAT_1_LEARNER_KEYS.get(key, key)}"

    state = {rename_key(key): leaf for key, leaf in data["state"].items()}
    if ".fresh" not in data["state"]:
        state |= {key: {"value": value} for key, value in _FORMAT_2_LOOP_DEFAULTS.items()}
    estimates = [data["estimates"].get(name) for name in ("value", "episode_return", "gain")]
    value_steps, episode_steps, gain_steps = (estimate["steps"] if estimate else 0 for estimate in estimates)
    counts = {
        "validation_steps": 0,
        "diagnostic_steps": 0,
        "selection_steps": 0,
        "policy_step": data["counts"]["steps"],
        "evaluation_steps": max(value_steps, gain_steps) + episode_steps,
    }
    return data | {
        "state": state,
        "phases": [["on-policy", "the settings select it", 0]] if data["counts"]["updates"] else [],
        "policy": data["policy"] | {"deterministic": True},
        "counts": data["counts"] | counts,
    }


_CHECKPOINT_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _migrate_format_1_checkpoint}
