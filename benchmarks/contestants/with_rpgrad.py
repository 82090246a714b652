"""rpgrad with its defaults, on the Gymnasium env or (--variant compiled) on the equivalent built-in env.

--variant on-policy sets that learner, and keeps all other defaults.
"""

from protocol import TrainingMonitor

import rpgrad


def main(monitor):
    def should_stop(run):
        return monitor.should_stop(run.steps, run.policy.act_batch, run.seconds)

    env = f"rpgrad/{monitor.task.partition('-')[0]}" if monitor.variant == "compiled" else monitor.task
    learner = "on-policy" if monitor.variant == "on-policy" else None
    run = rpgrad.train(env, steps=10**9, seed=monitor.seed, callback=should_stop, score=False, learner=learner)
    monitor.result["compile_s"] = run.compile_seconds
    monitor.write_result()


if __name__ == "__main__":
    main(TrainingMonitor())
