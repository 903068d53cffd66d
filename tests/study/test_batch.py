from unittest.mock import patch

import pytest
import xarray as xr
from batch_cases import get_sweep_cases

import cpcore as cp
from cpcore.study.batch import cpu
from cpcore.study.scenario import Scenario

OPTIONS = {"noise": [0, 2], "seeds": 2, "frames": 30, "window": 12, "workers": 1, "progress": False}


@pytest.mark.parametrize("case", ["default", "mixed", "connected"])
def test_batched_sweep_equals_the_loop(case):
    scene = cp.roundabout()
    options = OPTIONS | get_sweep_cases(scene)[case]
    with (
        patch.object(cpu, "score_batch", wraps=cpu.score_batch) as score_batch,
        patch.object(cpu, "MIN_BATCH_FRAMES", 20),  # Each run then spans two batches.
    ):
        batched = cp.sweep(scene, **options)
        call_count = score_batch.call_count
        looped = cp.sweep(scene, link=lambda reports, time: reports, **options)
    assert score_batch.call_count == call_count >= 4
    assert batched.grid_f1.max() > 0
    xr.testing.assert_equal(batched.drop_vars("pose_rmse"), looped.drop_vars("pose_rmse"))
    xr.testing.assert_allclose(batched.pose_rmse, looped.pose_rmse, rtol=1e-12)  # Order of sums.


@pytest.mark.parametrize(
    ("ego", "connected"), [(None, None), (9, None), (None, slice(40)), (9, slice(40))]
)
def test_agent_counts_per_tick_equal_those_of_each_frame(ego, connected):
    scene = cp.roundabout()
    actors = list(dict.fromkeys(scene.actor.values.tolist()))
    scenario = Scenario(
        scene, cp.Settings(), None, ego and actors[ego], connected and actors[connected]
    )
    frames = map(scenario.timeline.frame, scenario.timeline.times[:600])
    expected = [scenario.candidates.count_agents(frame, scenario.grid) for frame in frames]
    assert max(expected) > 0
    assert scenario.available_agent_counts[:600].tolist() == expected
