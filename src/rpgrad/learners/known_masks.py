"""The action mask of each state of a Discrete observation space, with which a trained policy needs no `mask`."""

import numpy as np
from jaxtyping import Bool

from rpgrad.policies.agent import Agent
from rpgrad.rollouts.batch import Batch

type MaskTable = Bool[np.ndarray, "state option"] | None


def create_mask_table(agent: Agent) -> MaskTable:
    spaces = agent.spaces
    if agent.allowed is None and spaces.masked and spaces.observation.is_index:
        return np.zeros((spaces.observation.option_counts[0], sum(spaces.action.option_counts)), bool)
    return agent.allowed


def merge_masks(known_masks: MaskTable, batch: Batch) -> MaskTable:
    """Add the masks in `batch`. Return None if a state has had two different masks, so that none can be assumed."""
    if known_masks is None:
        return None
    states, masks, merged = batch.observations[:, 0].astype(int), batch.observations[:, 1:] != 0, known_masks.copy()
    is_new = ~known_masks[states].any(axis=1)
    merged[states[is_new]] = masks[is_new]
    return merged if (merged[states] == masks).all() else None
