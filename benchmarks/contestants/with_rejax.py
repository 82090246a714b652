"""rejax's PPO, tuned for each task and compiled together with the gymnax env of the same name."""

from functools import partial
from itertools import count

import jax
import rejax
from protocol import TrainingMonitor

COMMON_SETTINGS = {
    "agent_kwargs": {"hidden_layer_sizes": (32, 32), "activation": "tanh"},
    "num_envs": 32,
    "num_steps": 32,
    "num_epochs": 4,
    "num_minibatches": 4,
    "learning_rate": 5e-3,
    "max_grad_norm": 0.5,
    "ent_coef": 0.0,
    "normalize_observations": True,
    "normalize_rewards": True,
}
SETTINGS_BY_TASK = {
    "Pendulum-v1": {"gamma": 0.95, "gae_lambda": 0.9, "num_epochs": 8},
    "CartPole-v1": {"gamma": 0.98},
}


def main(monitor):
    agent = rejax.PPO.create(env=monitor.task, **COMMON_SETTINGS | SETTINGS_BY_TASK.get(monitor.task, {}))
    run_update = jax.jit(agent.train_iteration)

    @jax.jit
    def select_actions(state, observations):
        normalised_observations = agent.normalize_obs(state.obs_rms_state, observations)
        return agent.actor.apply(state.actor_ts.params, normalised_observations, method="_action_dist").mode()

    state = jax.jit(agent.init_state)(jax.random.PRNGKey(monitor.seed))
    # Compile before the timer starts. The first update may change the state's dtypes, so the second may recompile.
    jax.block_until_ready(run_update(run_update(state)))
    monitor.start_timer()
    for update_count in count(1):
        state = jax.block_until_ready(run_update(state))
        if monitor.should_stop(update_count * agent.iteration_size, partial(select_actions, state)):
            break
    monitor.write_result()


if __name__ == "__main__":
    main(TrainingMonitor())
