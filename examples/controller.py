"""A pendulum controller that is trained with rpgrad and then runs without it, and without JAX.

`python examples/controller.py` trains and exports it, and starts a second process to run it.
`python examples/controller.py FILE.onnx` is that second process. Training needs the extra `onnx`.
"""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnxruntime

MODEL = "runs/controller.onnx"


def train_and_export():
    import rpgrad

    run = rpgrad.train("rpgrad/Pendulum", gamma=0.97)
    rpgrad.export(run, onnx=MODEL)
    print(f"Wrote {MODEL}. Its value is {run.value}.", flush=True)


def control(model, episodes=10):
    session, plant = onnxruntime.InferenceSession(model), gym.make("Pendulum-v1")
    returns, rng = np.zeros(episodes), np.random.default_rng(0)
    noise_size = next((entry.shape[1] for entry in session.get_inputs() if entry.name == "noise"), 0)
    for episode in range(episodes):
        (observation, _), over = plant.reset(seed=episode), False
        while not over:
            noise = {"noise": rng.random((1, noise_size), np.float32)} if noise_size else {}  # if the policy samples
            (torques,) = session.run(["action"], {"observation": observation[None], **noise})
            observation, reward, _, over, _ = plant.step(torques[0])
            returns[episode] += reward
    print(f"Mean return in {episodes} episodes of Pendulum-v1: {returns.mean():.0f}")
    print(f"JAX imported: {'jax' in sys.modules}")


if __name__ == "__main__":
    if sys.argv[1:]:
        control(sys.argv[1])
    else:
        train_and_export()
        subprocess.run([sys.executable, __file__, MODEL], check=True)
