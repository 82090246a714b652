"""The code in the README, the manual and the examples runs as printed."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import rpgrad

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page):
    script = Path("page.py")
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    runpy.run_path(str(script), run_name="__main__")


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"^::: rpgrad\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(rpgrad.__all__)


def test_the_demo_learns_and_draws_its_curve():
    run = runpy.run_path(str(ROOT / "examples/demo.py"))["run"]
    assert run.value.low > -60  # an untrained policy has -220
    assert (run.folder / "learning-curve.png").stat().st_size > 10_000


def test_the_exported_controller_swings_up_without_jax():
    command = [sys.executable, ROOT / "examples/controller.py"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "JAX imported: False" in printed
    assert int(re.search(r"Pendulum-v1: (-?\d+)", printed)[1]) > -300


def test_the_inventory_example_improves_on_the_present_rule(capsys):
    runpy.run_path(str(ROOT / "examples/inventory.py"), run_name="__main__")
    low = re.search(r"from the trained policy instead: \S+ \(95% interval (\S+) to", capsys.readouterr().out)[1]
    assert float(low) > 0
