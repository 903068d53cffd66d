import numpy as np
import scipy.stats
from numba import njit

from cpcore.utils.random_streams import derive_key, hash_counter, sample_normal, sample_uniform


@njit
def draw_samples(key, count):
    samples = np.empty((3, count))
    for i in range(count):
        samples[0, i], samples[1, i] = sample_uniform(key, i), sample_normal(key, count + i)
        samples[2, i] = sample_normal(hash_counter(key, i), 0)
    return samples


def test_hash_matches_the_splitmix64_reference_sequence():
    with np.errstate(over="ignore"):
        outputs = [int(hash_counter(1234567, i)) % 2**64 for i in range(3)]
    assert outputs == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_samples_follow_their_distributions_and_are_uncorrelated():
    samples = np.vstack([draw_samples(derive_key(0, name), 50_000) for name in "ab"])
    for row, distribution in zip(samples, ["uniform", "norm", "norm"] * 2, strict=True):
        assert scipy.stats.kstest(row, distribution).pvalue > 0.001
    correlations = np.corrcoef(np.vstack([samples, np.roll(samples[1], 1)]))
    np.testing.assert_allclose(correlations, np.eye(7), atol=0.018)  # Four standard errors.
