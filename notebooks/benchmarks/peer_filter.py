"""cpcore's filter written for the `particles` library, as a Feynman-Kac model.

It has the same state, noise, shared Kalman variance, resampling rule and noise after resampling.
It leaves out what this benchmark's drives do not need: outliers, missing inputs and staged fixes.
"""

import numpy as np
import particles as smc
from particles.collectors import Moments

from cpcore.perception.localization import filter_step
from cpcore.perception.localization.particles import BANDWIDTH


class Ackermann(smc.FeynmanKac):
    """Columns: x, y, yaw, the speed's scale, the offset. Positions are before the step's fix."""

    def __init__(self, time, gnss, speed, steering, seed, sigma=2.0, wheelbase=2.7):
        super().__init__(T=len(time))
        self.gnss, self.noise, self.rng = gnss, sigma**2, np.random.default_rng(seed)
        self.duration = np.diff(time, prepend=time[0])
        self.distance, self.curvature = speed * self.duration, np.tan(steering) / wheelbase
        length, curvature, along = (
            np.abs(self.distance),
            np.abs(self.curvature),
            0.1 * self.duration,
        )
        self.turn_sigma = np.hypot(
            length * 0.005 / wheelbase / np.cos(steering) ** 2, along * curvature
        )
        added = along**2 + filter_step.POSITION_RANDOM_WALK**2 * self.duration
        added += length * (
            filter_step.SLIP_PER_DISTANCE**2 + filter_step.SLIP_PER_TURN**2 * curvature
        )
        self.gain = np.ones(self.T)
        for t in range(1, self.T):
            variance = self.gain[t - 1] * self.noise + added[t]
            self.gain[t] = variance / (variance + self.noise)

    def M0(self, N):
        state = np.zeros((N, 5))
        state[:, :2], state[:, 2] = self.gnss[0], np.arange(N) * 2 * np.pi / N
        state[:, 3:] = self.rng.normal((1, 0), (filter_step.SCALE_SIGMA, 1), (N, 2))
        return state

    def time_to_resample(self, run):
        self.resampled = super().time_to_resample(run)
        return self.resampled

    def M(self, t, xp):
        x, y, yaw, scale, offset = (self.regularize(xp) if self.resampled else xp).T
        x, y = self.correct_position(t - 1, x, y)
        distance = self.distance[t] * scale
        half = (distance * self.curvature[t] + self.rng.normal(0, self.turn_sigma[t], len(x))) / 2
        cos, sin = np.cos(yaw + half), np.sin(yaw + half)
        forward, lateral = distance * (1 - half * half / 6), 2 * offset * half
        if t % 10 == 0:
            scale = scale + self.rng.normal(0, filter_step.SCALE_RANDOM_WALK, len(x))
        x, y = x + forward * cos - lateral * sin, y + forward * sin + lateral * cos
        return np.array([x, y, yaw + 2 * half, scale, offset]).T

    def logG(self, t, xp, x):
        squared = (x[:, 0] - self.gnss[t, 0]) ** 2 + (x[:, 1] - self.gnss[t, 1]) ** 2
        return squared * (-0.5 * (1 - self.gain[t]) / self.noise)

    def correct_position(self, t, x, y):
        return x + self.gain[t] * (self.gnss[t, 0] - x), y + self.gain[t] * (self.gnss[t, 1] - y)

    def regularize(self, state):
        middle = np.arctan2(np.sin(state[:, 2]).mean(), np.cos(state[:, 2]).mean())
        state[:, 2] = middle + wrap_angle(state[:, 2] - middle)
        mean, factor = state.mean(axis=0), np.linalg.cholesky(np.cov(state.T) + 1e-12 * np.eye(5))
        noise = self.rng.standard_normal(state.shape) @ factor.T
        return mean + np.sqrt(1 - BANDWIDTH**2) * (state - mean) + BANDWIDTH * noise


def wrap_angle(angle):
    return angle - 2 * np.pi * np.rint(angle / (2 * np.pi))


def compute_moments(weights, state):
    yaw = np.arctan2(weights @ np.sin(state[:, 2]), weights @ np.cos(state[:, 2]))
    x, y = weights @ state[:, :2]
    deviations = np.array([state[:, 0] - x, state[:, 1] - y, wrap_angle(state[:, 2] - yaw)])
    return (x, y, yaw), (deviations * weights) @ deviations.T


def localize_with_particles(time, gnss, speed, steering, particles, seed):
    """Poses (T, 3) and covariances (T, 3, 3), with `localize`'s default noise."""
    np.random.seed(seed)  # noqa: NPY002  (the library resamples from numpy's global state)
    model = Ackermann(time, gnss, speed, steering, seed)
    run = smc.SMC(fk=model, N=particles, collect=[Moments(mom_func=compute_moments)])
    run.run()
    pose, covariance = map(np.array, zip(*run.summaries.moments, strict=True))
    pose[:, 0], pose[:, 1] = model.correct_position(slice(None), pose[:, 0], pose[:, 1])
    scale = np.column_stack([1 - model.gain, 1 - model.gain, np.ones(model.T)])
    covariance *= scale[:, :, None] * scale[:, None, :]
    covariance[:, [0, 1], [0, 1]] += model.gain[:, None] * model.noise
    return pose, covariance
