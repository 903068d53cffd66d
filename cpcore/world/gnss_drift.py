"""GNSS errors that are correlated over time and between agents."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from cpcore.utils.validation import FloatArray

# From (k,) times, (k, 3) true poses, the σ per axis and a generator to (k, 2) fixes.
GnssModel = Callable[[FloatArray, FloatArray, float, np.random.Generator], ArrayLike]


class GaussMarkovGnss:
    """A `GnssModel` whose error is a shared bias, a Gauss-Markov drift and white noise.

    `shared_sample` (2,) is standard normal and equal for all agents, and carries `shared_fraction`
    of the variance. Of the remainder, `white_fraction` is white, and the rest drifts with an
    autocorrelation of exp(-lag / `correlation_time`).
    """

    def __init__(
        self,
        correlation_time: float,
        white_fraction: float,
        shared_fraction: float,
        shared_sample: FloatArray,
    ) -> None:
        self._decay_rate = 1 / correlation_time if correlation_time else math.inf
        self._bias = math.sqrt(shared_fraction) * shared_sample
        self._white_scale = math.sqrt((1 - shared_fraction) * white_fraction)
        self._drift_scale = math.sqrt((1 - shared_fraction) * (1 - white_fraction))
        self._time, self._drift = -math.inf, 0j

    def __call__(
        self, times: FloatArray, poses: FloatArray, sigma: float, rng: np.random.Generator
    ) -> FloatArray:
        samples = rng.standard_normal((len(times), 4)).view(complex).tolist()
        errors = []
        for time, (innovation, white_noise) in zip(times.tolist(), samples, strict=True):
            decay = math.exp(-self._decay_rate * max(time - self._time, 1e-9))
            self._time = time
            self._drift = decay * self._drift + math.sqrt(1 - decay**2) * innovation
            error = self._drift_scale * self._drift + self._white_scale * white_noise
            errors.append((error.real, error.imag))
        return poses[:, :2] + sigma * (self._bias + errors)
