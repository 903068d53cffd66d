"""Fill a polygon with annular sectors, the only shape that a `Sensor` has."""

import cmath
import math
from itertools import pairwise
from typing import NamedTuple

Edge = tuple[complex, complex]

AREA_TOLERANCE = 0.003  # A wedge is halved while it loses more than this fraction of the polygon.
MIN_OPENING = math.radians(1)


class Sector(NamedTuple):
    """An annular sector, in metres and radians."""

    center: complex
    min_range: float
    max_range: float
    axis: float
    opening: float


def inscribe_sectors(vertices: list[complex]) -> list[Sector]:
    """Return sectors about the origin that lie entirely inside a polygon, convex or not."""
    edges = list(pairwise([*vertices, vertices[0]]))
    area = abs(sum(_compute_cross_product(a, b) for a, b in edges)) / 2
    # No vertex lies inside a wedge, so an edge that enters one crosses all of it.
    bearings = sorted({cmath.phase(v) for v in (*vertices, 1, 1j, -1, -1j) if v})
    wedges = list(pairwise([*bearings, bearings[0] + math.tau]))
    sectors = []
    while wedges:
        start, end = wedges.pop()
        if end - start < 1e-6:
            continue
        axis, opening = (start + end) / 2, end - start
        intervals, overlap_area = _find_inside_intervals(edges, start, end)
        filled_area = sum(far**2 - near**2 for near, far in intervals) * opening / 2
        if overlap_area - filled_area > AREA_TOLERANCE * area and opening > 2 * MIN_OPENING:
            wedges += (start, axis), (axis, end)
        else:
            sectors += [Sector(0j, near, far, axis, opening) for near, far in intervals]
    return sectors


def _find_inside_intervals(
    edges: list[Edge], start: float, end: float
) -> tuple[list[tuple[float, float]], float]:
    """Return the radial intervals in which a wedge is inside the polygon, and the overlap area."""
    right, middle, left = (cmath.rect(1, angle) for angle in (start, (start + end) / 2, end))
    crossings = []
    for a, b in edges:
        moment = _compute_cross_product(a, b)
        straddles = (_compute_cross_product(middle, a) > 0) != (
            _compute_cross_product(middle, b) > 0
        )
        if straddles and abs(moment) > 1e-9 and moment / _compute_cross_product(middle, b - a) > 0:
            p, q = (ray * moment / _compute_cross_product(ray, b - a) for ray in (right, left))
            closest_point = (b - a) * -1j * moment / abs(b - a) ** 2
            in_wedge = (
                _compute_cross_product(right, closest_point) > 0
                and _compute_cross_product(closest_point, left) > 0
            )
            min_distance = abs(closest_point) if in_wedge else min(abs(p), abs(q))
            crossings.append((min_distance, max(abs(p), abs(q)), _compute_cross_product(p, q) / 2))
    # Even-odd rule: from the outside inwards, the edges alternately enter and leave the polygon.
    crossings.sort(reverse=True)
    intervals, area = [], 0.0
    for index in range(0, len(crossings), 2):
        inner = crossings[index + 1 :]
        area += crossings[index][2] - (inner[0][2] if inner else 0.0)
        near = max((max_distance for _, max_distance, _ in inner), default=0.0)
        if near < (far := crossings[index][0]):
            intervals.append((near, far))
    return intervals, area


def _compute_cross_product(a: complex, b: complex) -> float:
    return a.real * b.imag - a.imag * b.real
