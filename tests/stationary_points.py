"""MDPs with 7 states and 3 actions on which the unsaturated policy `LOGITS` is arbitrarily close to stationary."""

import numpy as np

import rpgrad
from rpgrad.exact import tabular

GAMMA = 0.9
LOGITS = np.random.default_rng(0).normal(0, 0.5, (7, 3))


def scale_advantages(mdp, factor):
    """Return `mdp` with the same V under `LOGITS`, and with its advantages and ∇J multiplied by `factor`."""
    transitions = mdp.probabilities.reshape(7, 3, 7)
    values = tabular.compute_state_values(mdp, tabular.compute_softmax(mdp, LOGITS), GAMMA)
    advantages = mdp.mean_rewards + GAMMA * transitions @ values - values[:, None]
    return rpgrad.TabularMDP(transitions, mdp.mean_rewards - (1 - factor) * advantages)


def compute_exact_squared_norm(mdp, logits):
    return round((tabular.compute_gradient(mdp, logits, GAMMA) ** 2).sum(), 24)
