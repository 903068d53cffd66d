"""Recorded trajectories with position noise or a low sampling rate."""

import numpy as np
import pytest
from traffic import get_rows, make_circular_tracks

import cpcore as cp


def add_jitter(table, sigma=0.05):
    east, north = np.random.default_rng(0).normal(0, sigma, (2, len(table)))
    return table.assign(x=table.x + east, y=table.y + north)


@pytest.mark.parametrize(
    "table",
    [add_jitter(make_circular_tracks(seconds=30)), make_circular_tracks(rate=1, seconds=30)],
    ids=["jitter", "1 Hz"],
)
def test_exact_fixes_give_the_true_position_and_the_highest_recall(table):
    scene = cp.make_scene(table)
    scores = cp.sweep(scene, 3, (0, 0.5), 2, frames=40, workers=1, progress=False).mean("seed")
    assert scores.pose_rmse.sel(noise=0) == 0
    assert scores.occupied_recall.sel(noise=0) > max(scores.occupied_recall.sel(noise=0.5), 0.9)


def test_jitter_does_not_corrupt_derived_yaw_and_speed():
    truth = make_circular_tracks(seconds=30)
    parked = truth.actor == "2"
    truth.loc[parked, ["x", "y"]] = 1500.0, -5.0
    derived = get_rows(cp.make_scene(add_jitter(truth).drop(columns=["yaw", "vx", "vy"])))
    assert derived.yaw[parked].nunique() == 1
    assert np.hypot(derived.vx, derived.vy)[parked].mean() < 0.1
    inner = ~parked & truth.time.between(2, 28)  # At a track's ends the differences are one-sided.
    assert abs(np.angle(np.exp(1j * (derived.yaw - truth.yaw)[inner]))).max() < np.radians(2)
