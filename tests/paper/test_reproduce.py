import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rpgrad
from rpgrad.cli.main import main
from rpgrad.estimators.base import predict_zero_values
from rpgrad.estimators.registry import resolve_estimator
from rpgrad.estimators.scores import sum_weighted_scores
from rpgrad.exact import tabular
from rpgrad.paper import bernoulli, pendulum
from rpgrad.paper.claims import evaluate_claims
from rpgrad.paper.points import ExperimentConfig, read_points
from rpgrad.paper.population import assign_run_indices, train_population
from rpgrad.paper.reproduce import EXPERIMENTS
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.options import Options
from rpgrad.updates.plain import PlainStep

CONFIG = ExperimentConfig(run_count=2, scale=0.001, seed=0)


@pytest.mark.parametrize("estimator_name", ["rpg", "rpg-advantage", "reinforce"])
def test_population_update_matches_independent_runs(estimator_name):
    estimator, rng, gamma = resolve_estimator(estimator_name), np.random.default_rng(0), 0.7
    with open_simulator(pendulum.ENV, Options()) as simulator:
        agents = [
            replace(agent, parameters=agent.parameters + rng.normal(0, 0.1, 161).astype("f"))
            for agent in pendulum.create_initial_agents(simulator, CONFIG)
        ]
        _, iterate = train_population(
            pendulum.ENV, agents, estimator, [PlainStep(1)], gamma, 1, np.random.default_rng(1)
        )
        requests = assign_run_indices(estimator.plan(np.random.default_rng(1), 2, gamma))
        group_size = estimator.group_size
        for run_index, agent in enumerate(agents):
            batch = simulator.sample(agent, requests[run_index * group_size : (run_index + 1) * group_size])
            credit = estimator.terms(batch, gamma, predict_zero_values).credit
            expected_step = sum_weighted_scores(agent, batch, credit)
            actual_step = iterate.parameters[0, run_index] - agent.parameters
            assert np.linalg.norm(actual_step - expected_step) < 1e-3 * np.linalg.norm(expected_step)
            assert iterate.step_counts[0, run_index] == batch.steps


def test_policy_has_the_published_parameter_count_and_std():
    with open_simulator(pendulum.ENV, Options()) as simulator:
        agent = pendulum.create_initial_agents(simulator, CONFIG)[0]
    rng = np.random.default_rng(0)
    torques = [agent.act([1, 0, 0], deterministic=False, rng=rng) for _ in range(500)]
    assert len(agent.parameters) == 161
    assert np.std(torques) == pytest.approx(1, abs=0.15)


@given(st.floats(-5, 5), st.floats(-5, 5))
def test_closed_forms_match_the_tabular_solver(first_logit, second_logit):
    gradient = tabular.compute_gradient(bernoulli.ALTERNATING_MDP, [[0, first_logit]] * 2, bernoulli.GAMMA)
    expected_gradient = gradient[:, 1].sum()
    assert bernoulli.compute_alternating_gradient(np.array(first_logit)) == pytest.approx(expected_gradient, abs=1e-9)
    logits = np.array([first_logit, second_logit])
    probabilities = tabular.compute_softmax(bernoulli.MATCHING_MDP, [bernoulli.enumerate_bit_vectors(2) @ logits])
    expected_value = tabular.compute_value(bernoulli.MATCHING_MDP, probabilities, bernoulli.GAMMA)
    assert bernoulli.compute_matching_value(logits) == pytest.approx(expected_value)


def test_command_writes_data_figures_and_claims_computed_from_the_data(tmp_path, capsys):
    assert main(["reproduce", "--out", str(tmp_path), "--runs", "2", "--scale", "0.001", "--json"]) == 0
    printed_claims = json.loads(capsys.readouterr().out)["claims"]
    markdown = (tmp_path / "results.md").read_text("utf-8")
    assert all(claim["measured"] in markdown for claim in printed_claims)
    assert sum(f"({path.name})" in markdown for path in tmp_path.glob("*.png")) == 7
    results = {name: read_points(tmp_path / f"{name}.csv") for name in EXPERIMENTS}
    assert [claim._asdict() for claim in evaluate_claims(results)] == printed_claims

    def evaluate_theorem_3(scale_factor):
        scaled_points = [
            point._replace(mean=point.mean * scale_factor) if point.quantity == bernoulli.RUNNING_MEAN else point
            for point in results["theorems"]
        ]
        claims = evaluate_claims(results | {"theorems": scaled_points})
        return next(claim.holds for claim in claims if claim.source == "Theorem 3")

    assert (evaluate_theorem_3(1), evaluate_theorem_3(1e9)) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"only": ["saddle"]}, "run every part"), ({"only": ["sadle"]}, "saddle"), ({"runs": 1}, "runs")],
)
def test_invalid_arguments_create_no_output(tmp_path, arguments, message):
    with pytest.raises(rpgrad.InputError, match=message):
        rpgrad.reproduce(tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()
