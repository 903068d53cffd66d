"""The benchmark's peers do the same work as cpcore, and the manual shows the stored timings."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import cpcore as cp


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "notebooks/benchmarks")
    return importlib.import_module


@pytest.fixture
def peers(import_benchmark):
    for name in ("cv2", "tcod"):
        pytest.importorskip(name, reason="the peers come with `make bench`")
    return import_benchmark("peers")


@pytest.mark.parametrize("name", ["compute_view_with_opencv", "compute_view_with_tcod"])
def test_peer_views_differ_from_ours_only_along_edges(import_benchmark, peers, name):
    comparisons = import_benchmark("comparisons")
    inputs = comparisons.create_view_inputs(comparisons.WORLDS[1], seed=0)
    ours, theirs = cp.field_of_view(*inputs), getattr(peers, name)(*inputs)
    assert (
        comparisons.compute_agreement(ours, theirs, False) > 0.96
    )  # Edges hold about 4% of seen cells.
    assert (
        comparisons.compute_agreement(cp.field_of_view(*inputs[:3]), theirs, False) < 0.8
    )  # No shadows.


def test_peer_fusion_gives_our_probabilities(import_benchmark, peers):
    comparisons = import_benchmark("comparisons")
    inputs = comparisons.create_fusion_inputs(comparisons.WORLDS[1], seed=0)
    ours, theirs = cp.fuse(*inputs).probability, peers.fuse_with_opencv(*inputs)
    assert comparisons.compute_agreement(ours, theirs, 0.5) > 0.96
    assert np.mean(theirs[ours > 0.5] > 0.5) > 0.96


def test_peer_filter_gives_our_poses_and_covariances(import_benchmark):
    pytest.importorskip("particles", reason="the peers come with `make bench`")
    _, inputs = import_benchmark("comparisons").simulate_drive(seed=0)
    ours = cp.localize(*inputs, particles=10_000, gnss_correlation_time=0)
    pose, covariance = import_benchmark("peer_filter").localize_with_particles(
        *inputs, particles=10_000, seed=0
    )
    sigma = np.sqrt(np.diag(covariance[-1]))
    # Both have sampling error, which twenty resamplings bring to about 5% of a deviation.
    assert np.abs((ours.pose[-1] - pose[-1]) / sigma).max() < 0.2
    assert np.abs((ours.covariance[-1] - covariance[-1]) / np.outer(sigma, sigma)).max() < 0.2


def test_the_manual_shows_the_stored_tables(import_benchmark):
    manual = import_benchmark("manual")
    assert manual.PAGE.read_text(encoding="utf-8") == manual.render_page()
