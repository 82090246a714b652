"""Train the paper's pendulum, print its value and draw its learning curve."""

import tempfile
from pathlib import Path

import rpgrad
from rpgrad.runs.report.charts import curves

Path("runs").mkdir(exist_ok=True)
folder = Path("runs", Path(tempfile.mkdtemp(prefix="demo-", dir="runs")).name)  # a run never overwrites another

run = rpgrad.train("rpgrad/PaperPendulum", gamma=0.97, out=folder)
curves([run]).savefig(folder / "learning-curve.png", dpi=160)

print(f"Trained for {run.steps:,} steps in {run.seconds:.2f} s, and {run.compile_seconds:.1f} s of compiling.")
print(f"Value of the policy's {run.policy.action_mode} actions at gamma 0.97: {run.value}")
print(f"Learning curve: {folder / 'learning-curve.png'}")
print(f"For a full report, run: rpgrad report {folder}")
