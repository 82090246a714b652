"""Shared type aliases. A flat observation or action is one float32 vector (see `spaces`)."""

import os

import numpy as np
from jaxtyping import Float, Real

type StrPath = str | os.PathLike[str]

type StepArray = Real[np.ndarray, " step"]
type RolloutArray = Real[np.ndarray, " rollout"]
type FlatObservations = Float[np.ndarray, "step observation_size"]
type FlatActions = Float[np.ndarray, "step action_size"]
type ParameterVector = Float[np.ndarray, " parameter"]
