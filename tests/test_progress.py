"""Long calls show their step count in a terminal, and nothing otherwise."""

import sys

import pytest
import tqdm.auto

import rpgrad
from rpgrad import progress

ENV = "rpgrad/MachineReplacement"


def should_replace(observation, wear=6):
    return int(observation[0] >= wear)


@pytest.fixture
def bars(monkeypatch):
    created_bars = []

    class RecordedBar(tqdm.auto.tqdm):
        def __init__(self, **options):
            super().__init__(**options)
            created_bars.append(self)

    monkeypatch.setattr(tqdm.auto, "tqdm", RecordedBar)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    return created_bars


@pytest.mark.parametrize(
    ("description", "call"),
    [
        ("evaluate", lambda: rpgrad.evaluate("CartPole-v1", lambda _: 0, 0.5, rollouts=20).steps),
        ("compare", lambda: rpgrad.compare(ENV, should_replace, lambda _: 1, 0.5, rollouts=20).steps),
        ("tune", lambda: rpgrad.tune(ENV, should_replace, {"wear": (6, 0, 15)}, 0.5, 200, score=False).steps),
        ("final evaluation", lambda: rpgrad.train("CartPole-v1", 0.5, 500).evaluation_steps),
        ("solve", lambda: len([rpgrad.solve(ENV, 0.5)])),
    ],
)
def test_long_call_counts_its_work_in_a_terminal(description, call, bars, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    minimum_count = call()
    (bar,) = bars
    assert bar.n >= minimum_count > 0
    assert f"{description}: " in capsys.readouterr().err


@pytest.mark.parametrize(("is_terminal", "delay_seconds"), [(False, 0), (True, 600)])
def test_short_or_redirected_call_prints_nothing(is_terminal, delay_seconds, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay_seconds)
    rpgrad.solve(ENV, 0.5)
    assert capsys.readouterr().err == ""
