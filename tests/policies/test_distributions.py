"""Each distribution's samples, density, entropy and KL divergence are consistent."""

import jax
import numpy as np
import pytest
from checks import is_within_tolerance

from rpgrad import Categorical, Estimate, Gaussian, Mixed, TruncatedGaussian
from rpgrad.policies.noise import generate_noise

MEAN, LOG_STD, LOGITS = np.array([0.8, -0.2]), np.array([-0.5, 0.3]), np.array([0.5, -1.0, 0.0, 1.0, 0.2])
ALLOWED = np.array([True, True, True, False, True])


@pytest.mark.parametrize(
    ("make_distribution", "noise_size"),
    [
        (lambda scale: Gaussian(scale * MEAN, scale * LOG_STD), 2),
        (
            lambda scale: Mixed(
                TruncatedGaussian(scale * MEAN, scale * LOG_STD), Categorical(scale * LOGITS, (2, 3))
            ).masked(ALLOWED),
            7,
        ),
    ],
    ids=["gaussian", "truncated and masked categorical"],
)
def test_samples_match_the_analytic_entropy_and_kl(make_distribution, noise_size):
    @jax.jit
    def compute_statistics():
        distribution, other = make_distribution(1.0), make_distribution(0.3)

        def sample_log_probs(step_index):
            action = distribution.sample(
                generate_noise(noise_size, np.array([1, 2, 2**31, 0], np.uint32), step_index).uniforms
            )
            return distribution.log_prob(action), other.log_prob(action)

        return (
            *jax.vmap(sample_log_probs)(np.arange(100_000, dtype=np.uint32)),
            distribution.entropy(),
            distribution.kl(other),
        )

    log_probs, other_log_probs, entropy, kl = (np.asarray(statistic, float) for statistic in compute_statistics())
    assert is_within_tolerance(Estimate.of(-log_probs), entropy)
    assert is_within_tolerance(Estimate.of(log_probs - other_log_probs), kl)


def test_noise_is_uniform_and_uncorrelated_across_steps_coordinates_and_keys():
    keys = np.array([[1, 2, 2**31, 0], [2, 2, 2**31, 0], [1, 3, 2**31, 0]], np.uint32)
    generate_steps = jax.vmap(
        lambda step_index: jax.vmap(lambda words: generate_noise(3, words, step_index).uniforms)(keys)
    )
    noise = np.asarray(jax.jit(generate_steps)(np.arange(40_000, dtype=np.uint32)), float).reshape(-1, 18) - 0.5
    assert is_within_tolerance(Estimate.of(noise), np.zeros(18))
    assert is_within_tolerance(
        Estimate.of((noise[:, :, None] * noise[:, None]).reshape(len(noise), -1)), np.eye(18) / 12
    )
