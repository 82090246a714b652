"""The measurement protocol of all contestants. Every peer's venv imports it, so it needs only NumPy and Gymnasium.

After an update, if the step count has grown by 5%, the timer pauses and the deterministic policy is evaluated on 100
episodes of the standard Gymnasium env. Training stops at the first mean return that reaches the threshold.
"""

import argparse
import json
import resource
import time
from pathlib import Path

MAX_EVALUATION_ENV_COUNT = 20
FIRST_EVALUATION_SEED = 10_000


class TrainingMonitor:
    """The timer and stopping rule of one training run, configured by the command line."""

    def __init__(self):
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("task", help="a Gymnasium id")
        parser.add_argument("--variant", default="")
        parser.add_argument("--seed", type=int, default=0)
        stop_group = parser.add_mutually_exclusive_group(required=True)
        stop_group.add_argument("--threshold", type=float, help="stop at this mean return")
        stop_group.add_argument("--steps", type=int, help="stop after this many steps, and evaluate only then")
        parser.add_argument("--cap", type=float, default=float("inf"), help="the training timeout in seconds")
        parser.add_argument("--episodes", type=int, default=100, help="the episodes of one evaluation")
        parser.add_argument("--growth", type=float, default=1.05, help="the factor in steps between evaluations")
        parser.add_argument("--out", type=Path, help="the JSON result file; stdout by default")
        self.options = parser.parse_args()
        self.task, self.variant, self.seed = self.options.task, self.options.variant, self.options.seed
        self.result: dict = {"train_s": 0.0, "scoring_s": 0.0, "steps": 0, "score": None, "reached": False}
        self._next_evaluation_step = self.options.steps or 0
        self._env_count = min(MAX_EVALUATION_ENV_COUNT, self.options.episodes // 2)
        self._envs = []
        self.start_timer()

    def start_timer(self):
        """Start the timer. Call it after imports, construction and compilation."""
        self._start_time = time.perf_counter()

    def should_stop(self, step_count, act, train_seconds=None):
        """Evaluate the policy if that is due, and return whether to stop training. Call it after each update.

        `act` maps a batch of observations to deterministic actions. A contestant that
        compiles during training measures its own time and passes it as `train_seconds`.
        """
        stop_time = time.perf_counter()
        if train_seconds is None:
            train_seconds = self.result["train_s"] + stop_time - self._start_time
        self.result.update(train_s=train_seconds, steps=int(step_count))
        if train_seconds > self.options.cap:
            return True
        if step_count >= self._next_evaluation_step:
            self._next_evaluation_step = self.options.growth * step_count
            threshold = float("-inf") if self.options.steps else self.options.threshold
            mean_return = self._evaluate_policy(act, threshold)
            self.result.update(score=mean_return, reached=mean_return >= threshold)
        self.start_timer()
        self.result["scoring_s"] += self._start_time - stop_time
        return self.result["reached"]

    def write_result(self):
        import gymnasium

        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        text = json.dumps({**self.result, "peak_mb": peak_mb, "gymnasium": gymnasium.__version__})
        if self.options.out:
            self.options.out.write_text(text)
        else:
            print(text)

    def _evaluate_policy(self, act, threshold):
        import numpy as np

        returns = []
        while len(returns) < self.options.episodes:
            returns += self._run_episodes(act, FIRST_EVALUATION_SEED + len(returns))
            if np.mean(returns) + 4 * np.std(returns) / len(returns) ** 0.5 < threshold:
                break  # the mean is over 4 standard errors below the threshold
        return float(np.mean(returns))

    def _run_episodes(self, act, first_seed):
        import gymnasium
        import numpy as np

        self._envs = self._envs or [gymnasium.make(self.task) for _ in range(self._env_count)]
        for env in self._envs:
            env.unwrapped.is_slow = False  # see slow_crane.py
        observations = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(self._envs, first_seed)])
        returns = [0.0] * self._env_count
        active_envs = dict(enumerate(self._envs))
        while active_envs:
            actions = np.asarray(act(observations))  # a constant batch size avoids recompilation
            for env_index, env in list(active_envs.items()):
                observations[env_index], reward, terminated, truncated, _ = env.step(actions[env_index])
                returns[env_index] += float(reward)
                if terminated or truncated:
                    del active_envs[env_index]
        return returns
