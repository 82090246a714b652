"""The benchmarked implementations, their tasks, and the virtual environment of each third-party library."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CONTESTANTS_DIRECTORY = Path(__file__).resolve().parent
PROJECT_DIRECTORY = CONTESTANTS_DIRECTORY.parents[1]
UV = PROJECT_DIRECTORY / ".venv-uv" / "bin" / "uv"  # `make` installs it

SHORT_TASK_THRESHOLDS = {
    "Pendulum-v1": -200,
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "InvertedPendulum-v5": 950,
    "LunarLander-v3": 200,
}
LONG_TASK_THRESHOLDS = {"HalfCheetah-v5": 5000, "Hopper-v5": 3000, "Walker2d-v5": 3500}
SLOW_TASK = "slow_crane:SlowCrane-v0"
THRESHOLDS = SHORT_TASK_THRESHOLDS | LONG_TASK_THRESHOLDS | {SLOW_TASK: -45}  # the best linear rule gets -38
SHORT_TASKS, LONG_TASKS, TASKS = map(tuple, (SHORT_TASK_THRESHOLDS, LONG_TASK_THRESHOLDS, THRESHOLDS))
COMPILED_TASKS = ("Pendulum-v1", "CartPole-v1", "Acrobot-v1")

REQUIREMENTS = {
    "sb3": ["torch==2.16.0", "sb3-contrib==2.9.2", "gymnasium[box2d,mujoco]==1.4.0"],
    "sbx": ["torch==2.16.0", "sbx-rl==0.28.0", "gymnasium[mujoco]==1.4.0"],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", "jax==0.10.2", "gymnasium==1.4.0"],
    "rltools": ["rltools[mkl]==2.2.1", "gymnasium[mujoco]==1.4.0"],
}


@dataclass(frozen=True)
class Contestant:
    """One configuration of a `library`. `cache_variable` is the environment variable for its compilation cache."""

    library: str
    tasks: tuple[str, ...]
    variant: str = ""
    is_compiled: bool = False
    cache_variable: str | None = None

    @property
    def is_rpgrad(self):
        return self.library == "rpgrad"

    def build_command(self):
        python = sys.executable if self.is_rpgrad else ensure_peer_python(self.library)
        return [str(python), str(CONTESTANTS_DIRECTORY / f"with_{self.library}.py"), f"--variant={self.variant}"]


CONTESTANTS = {
    "sb3-ppo": Contestant("sb3", (*SHORT_TASKS, SLOW_TASK), "ppo"),
    "sb3-trpo": Contestant("sb3", SHORT_TASKS, "trpo"),
    "sbx-sac": Contestant("sbx", (*LONG_TASKS, SLOW_TASK)),
    "rltools": Contestant("rltools", ("Pendulum-v1", "InvertedPendulum-v5"), cache_variable="TMPDIR"),
    "rpgrad": Contestant("rpgrad", TASKS, cache_variable="RPGRAD_CACHE_DIR"),
    "rpgrad-on-policy": Contestant("rpgrad", (*SHORT_TASKS, SLOW_TASK), "on-policy", cache_variable="RPGRAD_CACHE_DIR"),
    "rejax": Contestant("rejax", COMPILED_TASKS, is_compiled=True, cache_variable="JAX_COMPILATION_CACHE_DIR"),
    "rpgrad-compiled": Contestant("rpgrad", COMPILED_TASKS, "compiled", True, "RPGRAD_CACHE_DIR"),
}


def ensure_peer_python(library):
    """Return the Python interpreter of `library`'s virtual environment, creating it if it is missing or outdated."""
    venv_directory = CONTESTANTS_DIRECTORY.parent / ".peers" / library
    python = venv_directory / "bin" / "python"
    requirements_path = venv_directory / "installed.txt"
    expected_requirements = "\n".join(REQUIREMENTS[library])
    if not requirements_path.exists() or requirements_path.read_text() != expected_requirements:
        print(f"Installing {library} into {venv_directory}", file=sys.stderr)
        for arguments in (
            ["venv", "--clear", venv_directory],
            ["pip", "install", "--python", python, *REQUIREMENTS[library]],
        ):
            subprocess.run([UV, "--quiet", *arguments], cwd=PROJECT_DIRECTORY, check=True)
        requirements_path.write_text(expected_requirements)
    return python
