"""The transform from the real test ground to the virtual scene."""

import cmath
import math
from dataclasses import dataclass

import numpy as np

from cpcore.hybrid.geodesy import Point, compute_displacement, displace_point
from cpcore.hybrid.measurement_buffer import MeasurementBuffer
from cpcore.utils import validation
from cpcore.world.simulators.base import Site, fit_circle

MAX_FIT_POINTS = 2000
MIN_RADIUS, MAX_RADIUS = 3.0, 100.0  # m, of a driven circle
MAX_RELATIVE_SCATTER = 0.15  # of the fixes about that circle, as a fraction of its radius
MIN_ARC_ANGLE = math.pi / 2  # rad of it that must have been driven
MAX_SITE_DISTANCE = 20_000.0  # m; a larger one is an error, such as longitude before latitude
LANE_TOLERANCE = 1.75  # m; a circle this close to a lane's radius is not scaled


@dataclass(frozen=True)
class Anchor:
    """Maps the test ground's `origin` to the scene's `position`.

    `origin` is (latitude, longitude) in degrees, or (x, y) for a log in metres. About it the drive
    is mirrored north to south if `mirror`, scaled by `scale` (speeds and the receiver's error
    with it), and rotated anticlockwise by `rotation` radians.
    """

    origin: Point
    position: Point = (0.0, 0.0)
    rotation: float = 0.0
    scale: float = 1.0
    mirror: bool = False

    def __post_init__(self) -> None:
        if abs(rotation := validation.check_number("rotation", self.rotation)) > math.tau:
            raise ValueError(
                f"rotation is in radians, got {rotation:g}; use np.radians({rotation:g})"
            )
        vars(self).update(
            origin=tuple(validation.check_array("origin", self.origin, (2,)).tolist()),
            position=tuple(validation.check_array("position", self.position, (2,)).tolist()),
            rotation=rotation,
            scale=validation.check_number("scale", self.scale, 0.01, 100),
            mirror=bool(self.mirror),
        )

    def transform(self, point: Point, is_geographic: bool = True) -> complex:
        """Return the scene's x + iy for a (latitude, longitude), or for a log's (x, y)."""
        offset = compute_displacement(self.origin, point, is_geographic)
        offset = offset.conjugate() if self.mirror else offset
        return complex(*self.position) + offset * cmath.rect(self.scale, self.rotation)


def resolve_anchor(
    anchor: Anchor | Point | None, buffer: MeasurementBuffer, site: Site
) -> tuple[Anchor, str]:
    """Return the anchor and a description of its source. A point maps to the site's centre."""
    if anchor is None:
        return fit_anchor(buffer, site)
    anchor = anchor if isinstance(anchor, Anchor) else Anchor(anchor, site.center)
    points = (anchor.transform(fix.position, buffer.is_geographic) for fix in buffer.fixes)
    if not any(abs(point - complex(*site.center)) < MAX_SITE_DISTANCE for point in points):
        raise ValueError(
            f"anchor leaves the drive over {MAX_SITE_DISTANCE / 1000:g} km from the site: its "
            f"origin is {anchor.origin}, and the first fix is at {buffer.fixes[0].position}"
        )
    return anchor, "given"


def fit_anchor(buffer: MeasurementBuffer, site: Site) -> tuple[Anchor, str]:
    """Return an anchor with which the drive follows the site's traffic, and its description.

    A driven circle maps to the ring's nearest lane. Any other drive keeps its size, and its
    latest or middle part is tangent to the ring.
    """
    fixes = buffer.fixes[:: 1 + len(buffer.fixes) // MAX_FIT_POINTS]
    points = buffer.project_fixes(fixes, fixes[0].position)
    if circle := _find_driven_circle(points):
        center, radius, is_clockwise = circle
        origin = displace_point(fixes[0].position, center, buffer.is_geographic)
        lane_radius = min(site.radii, key=lambda each: abs(each - radius), default=radius)
        scale = 1.0 if abs(lane_radius - radius) <= LANE_TOLERANCE else lane_radius / radius
        mirror = bool(site.radii) and is_clockwise != site.clockwise
        description = f"fitted to a driven circle of radius {radius:.1f} m"
        description += f", scaled by {scale:.2f} to fit the lane" * (scale != 1)
        description += ", mirrored to run with the traffic" * mirror
        return Anchor(origin, site.center, 0.0, scale, mirror), description
    index = len(fixes) - 1 if buffer.is_live else len(fixes) // 2
    neighbours = np.argsort(np.abs(np.arange(len(points)) - index), kind="stable")
    other = next((i for i in neighbours if abs(points[i] - points[index]) > MIN_RADIUS), index)
    heading = cmath.phase((points[other] - points[index]) * np.sign(other - index))
    south = site.center[0], site.center[1] - max(site.radii, default=0.0)
    anchor = Anchor(fixes[index].position, south, math.pi * site.clockwise - heading)
    return anchor, "no circle was driven, so the drive crosses the site off its lanes"


def _find_driven_circle(path: np.ndarray) -> tuple[complex, float, bool] | None:
    """Return the centre and radius of the circle with most inliers, and whether it is clockwise."""
    distinct = [path[0]]
    for point in path:  # Fixes at a standstill must not outweigh the others.
        if abs(point - distinct[-1]) > 1:
            distinct.append(point)
    if len(distinct) < 4:
        return None
    points = np.column_stack([np.real(distinct), np.imag(distinct)])
    best_inliers = np.zeros(len(points), dtype=bool)
    for subset in (s for n in (1, 2, 4, 8) for s in np.array_split(points, n) if len(s) >= 4):
        for _ in range(3):
            center, radius = fit_circle(subset)
            residuals = np.abs(np.hypot(*(points - center).T) - radius)
            inliers = residuals < min(2 * MAX_RELATIVE_SCATTER * radius, 5)
            subset = points[inliers] if inliers.sum() >= 4 else subset
        if MIN_RADIUS < radius < MAX_RADIUS and inliers.sum() > best_inliers.sum():
            best_inliers = inliers
    if best_inliers.sum() < max(4, len(points) / 2):
        return None
    center, radius = fit_circle(points[best_inliers])
    radials = (points - center) @ (1, 1j)
    angle = np.angle(radials[1:] * radials[:-1].conj())[best_inliers[1:] & best_inliers[:-1]].sum()
    scatter = np.abs(radials[best_inliers]).std()
    if abs(angle) < MIN_ARC_ANGLE or scatter > MAX_RELATIVE_SCATTER * radius:
        return None
    return complex(*center), radius, bool(angle < 0)
