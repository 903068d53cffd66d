"""Simulated drives for the particle filter, which share no code with it."""

import numpy as np

WHEELBASE = 2.7
PROFILES = {  # speed (m/s) and curvature (1/m) as functions of time
    "straight": lambda t: (12 + 0 * t, 0 * t),
    "roundabout": lambda t: (7 + np.sin(t / 4), np.clip(0.02 + 0.12 * np.sin(t / 3), -0.04, 0.06)),
    "stop_and_go": lambda t: (np.maximum(0, 3 + 6 * np.cos(t / 2.5)), 0.03 * np.sin(t / 5)),
    "slow": lambda t: (1.5 + 0 * t, 0.05 * np.sin(t / 6)),
    "reversing": lambda t: (4 * np.cos(t / 4), 0.08 * np.sin(t / 3)),
    "backing_out": lambda t: (np.interp(t, [0, 5, 7, 8, 12], [-2, -2, 0, 0, 7]), -0.1 * (t < 7)),
    "pulling_away": lambda t: (np.clip(2 * (t - 12), 0, 8), 0.03 * np.sin(t / 3)),
    "standstill": lambda t: (0 * t, 0 * t),
    "circle": lambda t: (3.5 + 0 * t, 1 / 11 + 0 * t),
    "ring": lambda t: (6 + 0 * t, 1 / 20 + 0 * t),
}
TIME = np.arange(400) / 10


def simulate_drive(profile, seed, noise=2.0, time=TIME):
    """Return the true rear-axle poses, and the noisy inputs of `localize` as a dict."""
    rng = np.random.default_rng([seed, 1])
    speed, curvature = PROFILES[profile](time)
    distance = speed * np.diff(time, prepend=time[0])
    turn = distance * curvature
    yaw = rng.uniform(-np.pi, np.pi) + np.cumsum(turn)
    position = np.cumsum(distance * np.sinc(turn / 2 / np.pi) * np.exp(1j * (yaw - turn / 2)))
    truth = np.column_stack([position.real, position.imag, yaw])
    return truth, {
        "time": time,
        "gnss": truth[:, :2] + rng.normal(0, noise, (len(time), 2)),
        "speed": speed + rng.normal(0, 0.1, len(time)),
        "steering": np.arctan(WHEELBASE * curvature) + rng.normal(0, 0.005, len(time)),
    }


def simulate_gauss_markov(time, sigma, correlation_time, seed):
    """Return a stationary (T, 2) error with the standard deviation `sigma` per axis."""
    errors = np.random.default_rng([seed, 2]).normal(0, sigma, (len(time), 2))
    for row, correlation in enumerate(np.exp(-np.diff(time) / correlation_time), start=1):
        errors[row] = correlation * errors[row - 1] + np.sqrt(1 - correlation**2) * errors[row]
    return errors


def compute_errors(track, truth):
    """Return a record per row: the errors, and whether the 95% ellipse contains the truth."""
    residual = track.pose[:, :2] - truth[:, :2]
    inverse = np.linalg.inv(track.covariance[:, :2, :2] + 1e-12 * np.eye(2))
    is_inside = np.einsum("ti,tij,tj->t", residual, inverse, residual) <= -2 * np.log(0.05)
    yaw = np.abs(np.angle(np.exp(1j * (track.pose[:, 2] - truth[:, 2]))))
    columns = np.hypot(*residual.T), is_inside, yaw, np.sqrt(track.covariance[:, 2, 2])
    return np.rec.fromarrays(columns, names="distance,is_inside,yaw,yaw_sigma")


def pool_errors(errors):
    return np.concatenate(errors).view(np.recarray)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))
