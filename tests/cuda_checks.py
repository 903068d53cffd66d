"""Comparisons of the CUDA kernels with the CPU, for a GPU and, as a script, numba's simulator."""

import numpy as np
import xarray as xr
from batch_cases import get_sweep_cases

import cpcore as cp


def check_fields_of_view(case_count, cells):
    for seed in range(case_count):
        rng = np.random.default_rng(seed)
        center = (691_234.5, 5_334_567.25) if seed % 2 else (0.0, 0.0)
        boxes = rng.uniform((-20, -20, -4, 1.5, 1.2, 0.5), (20, 20, 4, 6, 2.5, 4), (8, 6))
        boxes[:, :2] += center
        fov, height = np.radians([360, 179, 180, 181, 40][seed % 5]), [None, 1.6, 6][seed % 3]
        sensor = cp.Sensor(30, fov, rng.uniform(-1, 1, 3), min_range=seed % 3, height=height)
        pose = (*(rng.uniform(-12, 12, 2) + center), rng.uniform(-4, 4))
        arguments = cp.Grid(40.0, cells, center), pose, sensor, boxes
        expected = cp.field_of_view(*arguments, backend="cpu")
        assert expected.any()
        np.testing.assert_array_equal(cp.field_of_view(*arguments, backend="cuda"), expected)


def check_sweep(case, **options):
    scene = cp.roundabout()
    options = get_sweep_cases(scene)[case] | {"workers": 1, "progress": False} | options
    expected, actual = (cp.sweep(scene, backend=name, **options) for name in ("cpu", "cuda"))
    assert actual.attrs["backend"] == "cuda"
    assert expected.grid_f1.max() > 0
    xr.testing.assert_equal(actual.drop_vars("pose_rmse"), expected.drop_vars("pose_rmse"))
    xr.testing.assert_allclose(actual.pose_rmse, expected.pose_rmse, rtol=1e-9)  # Order of sums.


if __name__ == "__main__":
    check_fields_of_view(case_count=3, cells=66)
    size = {"frames": 2, "cell_size": 1.05, "particles": 16, "warm_up": 1.0, "run_in": 0.1}
    check_sweep("mixed", seeds=1, noise=[0, 2], **size)
