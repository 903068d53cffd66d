"""A fine grid, and helpers that run the robust method on it and read the result."""

import numpy as np

import cpcore as cp

GRID = cp.Grid(80.0, 320)


def find_box_cells(box, grid=GRID):
    """Return the mask of the cells whose centre lies in `box`."""
    offsets = (grid.x - box[0] + 1j * (grid.y - box[1])[:, None]) * np.exp(-1j * box[2])
    return (abs(offsets.real) <= box[3] / 2) & (abs(offsets.imag) <= box[4] / 2)


def get_probability(fused, x, y):
    return float(fused.probability[fused.grid.index(x, y)])


def compute_recall(fused, box):
    """Return the fraction of the cells of `box` that are classified as occupied."""
    return (fused.probability[find_box_cells(box, fused.grid)] > 0.5).mean()


def find_nearest_object(fused, box):
    """Return the index in `fused.objects` of the object nearest to `box`."""
    return np.hypot(*(fused.objects.boxes[:, :2] - box[:2]).T).argmin()


def fuse_sequence(steps, method="robust", grid=GRID, **options):
    """Fuse lists of reports in order, and return every result."""
    results = [None]
    for reports in steps:
        results.append(cp.fuse(grid, reports, method, results[-1], **options))
    return results[1:]
