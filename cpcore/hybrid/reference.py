"""Put a reference track on the vehicle's clock."""

import math

import numpy as np

from cpcore.hybrid.fix_quality import DEFAULT_GNSS_SIGMA
from cpcore.hybrid.logs import compute_day_offset
from cpcore.hybrid.measurement_buffer import MeasurementBuffer

MAX_CLOCK_OFFSET = 60.0  # s that are searched either way; GPS time is 18 s ahead of UTC
SEARCH_STEPS = (0.1, 0.005)  # s, of the coarse and the fine search
SAMPLE_COUNT, MIN_SAMPLE_COUNT = 200, 5  # fixes that are compared
BIAS_WEIGHT = 0.1  # of a constant displacement in the cost: it may be the receiver's bias
MAX_REFERENCE_DISTANCE = 6.0  # m at the median, or 5 σ of the receiver if that is more


def align_reference(
    reference: MeasurementBuffer, buffer: MeasurementBuffer, gnss_sigma: float | None
) -> float:
    """Shift the clock of `reference` to match the fixes of `buffer`, or raise a ValueError.

    Return the shift in seconds, without whole days. It is 0 unless the fixes clearly require one.
    """
    if reference.is_geographic != buffer.is_geographic:
        raise ValueError("reference and vehicle must both be in degrees, or both in metres")
    reference.shift_clock(compute_day_offset(buffer, reference, reference.fixes[0].time))
    if gnss_sigma is None:
        sigmas = [fix.sigma for fix in buffer.fixes if not math.isnan(fix.sigma)]
        gnss_sigma = float(np.median(sigmas or DEFAULT_GNSS_SIGMA))
    offset, distance = _estimate_clock_offset(reference, buffer, gnss_sigma)
    reference.shift_clock(offset)

    starts = [each.fixes[0].time for each in (reference, buffer)]
    ends = [math.inf if each.is_live else each.fixes[-1].time for each in (reference, buffer)]
    if max(starts) >= min(ends):
        raise ValueError(
            f"reference runs from {starts[0]:.1f} to {ends[0]:.1f} s and vehicle from "
            f"{starts[1]:.1f} to {ends[1]:.1f} s: they must overlap, on one clock"
        )
    if distance > max(MAX_REFERENCE_DISTANCE, 5 * gnss_sigma):
        raise ValueError(
            f"the fixes are {distance:.1f} m from the reference at the median, and no clock offset "
            f"within ±{MAX_CLOCK_OFFSET:g} s explains it: check that both logs are of one drive, "
            f"on one clock and in one frame, or raise Vehicle(gnss_sigma={gnss_sigma:g})"
        )
    return offset


def _estimate_clock_offset(
    reference: MeasurementBuffer, buffer: MeasurementBuffer, gnss_sigma: float
) -> tuple[float, float]:
    """Return the offset of the reference's clock (s), and the median distance with it (m)."""
    origin = buffer.fixes[0].position
    reference_times = np.array([fix.time for fix in reference.fixes])
    reference_points = reference.project_fixes(reference.fixes, origin)
    start, end = reference_times[0] - MAX_CLOCK_OFFSET, reference_times[-1] + MAX_CLOCK_OFFSET
    fixes = [fix for fix in buffer.fixes if start <= fix.time <= end]
    fixes = fixes[:: 1 + len(fixes) // SAMPLE_COUNT]
    times, points = np.array([fix.time for fix in fixes]), buffer.project_fixes(fixes, origin)

    def compute_residuals(offset: float) -> np.ndarray:
        shifted = np.interp(times - offset, reference_times, reference_points, np.nan, np.nan)
        return (points - shifted)[~np.isnan(shifted)]

    def compute_cost(offset: float) -> float:
        """Return the mean squared residual (m²), without the worst tenth."""
        if len(residuals := compute_residuals(offset)) < min_count:
            return math.inf
        residuals = residuals[np.argsort(np.abs(residuals))[: math.ceil(0.9 * len(residuals))]]
        return residuals.var() + BIAS_WEIGHT * abs(residuals.mean()) ** 2

    offsets = np.arange(-MAX_CLOCK_OFFSET, MAX_CLOCK_OFFSET, SEARCH_STEPS[0]).round(3)
    offsets = offsets[np.argsort(np.abs(offsets), kind="stable")]
    min_count = max(
        max(len(compute_residuals(each)) for each in offsets[::5]) / 2, MIN_SAMPLE_COUNT
    )
    costs = np.array([compute_cost(each) for each in offsets])
    # A shift must explain more than a bias within the receiver's 95% ellipse would.
    # Laps of a circle give several minima. Take the smallest offset that fits about equally well.
    margin = BIAS_WEIGHT * (2.45 * gnss_sigma) ** 2 + costs.min() / 4 + 0.01
    offset = 0.0
    if costs[0] > costs.min() + margin:
        nearest = offsets[np.argmax(costs <= costs.min() + margin)]
        coarse = offsets[np.argmin(np.where(np.abs(offsets - nearest) < 3, costs, np.inf))]
        fine = coarse + np.arange(-SEARCH_STEPS[0], SEARCH_STEPS[0], SEARCH_STEPS[1])
        offset = round(float(min(fine, key=compute_cost)), 3)
    residuals = compute_residuals(offset)
    return offset, float(np.median(np.abs(residuals))) if len(residuals) else 0.0
