"""Synthetic agents around an open area, for the tests of alignment and of the flags."""

import numpy as np

import cpcore as cp

GRID = cp.Grid(80.0, 160)
CAR_SIZE = 4.5, 1.9
POSES = np.array([[-12.0, -8.0, 0.3], [12.0, -7.0, 2.0], [1.0, 14.0, -1.4], [-3.0, -16.0, 1.0]])
CARS = np.array(  # Every agent sees each of them.
    [
        [-20.0, 12.0, 0.4, 4.2, 1.8],
        [21.0, 13.0, 2.2, 5.0, 2.0],
        [9.0, -24.0, 1.2, 4.6, 1.9],
        [27.0, 1.0, -0.6, 8.0, 2.4],
        [-25.0, 1.0, 1.6, 4.0, 1.7],
    ]
)


def apply_pose_error(boxes, pose, error):
    """Return `boxes` as reported by an agent at `pose` whose estimate is off by `error`."""
    boxes = np.array(boxes, float).reshape(-1, 5)
    offsets = (boxes[:, :2] - pose[:2]) @ (1, 1j) * np.exp(1j * error[2])
    boxes[:, :2] = np.column_stack([offsets.real, offsets.imag]) + pose[:2] + error[:2]
    boxes[:, 2] += error[2]
    return boxes


def create_report(agent, boxes=CARS, error=(0, 0, 0), sigma=(0, 0, 0), time=0.0, pose=None, **more):
    """Return an agent's report of true `boxes`, with a pose `error` and a stated `sigma`."""
    pose, error = np.array(POSES[agent] if pose is None else pose, float), np.array(error, float)
    fields = {"sensors": [cp.Sensor(60.0)], "size": CAR_SIZE} | more
    covariance = np.diag(np.square(sigma, dtype=float))
    objects = apply_pose_error(boxes, pose, error)
    return cp.Report(agent, time, pose + error, covariance, objects=objects, **fields)


def fuse_steps(steps, method="robust"):
    """Fuse lists of reports in order, and return every result."""
    results = [None]
    for reports in steps:
        results.append(cp.fuse(GRID, reports, method, results[-1]))
    return results[1:]


def list_flags(fused):
    return sorted({(flag.agent, flag.kind) for flag in fused.flags})
