"""Tolerances for comparing timestamps, and the age check of every receiver of reports."""

MAX_CLOCK_SKEW = 0.05  # s by which a timestamp may be ahead of the receiver's clock
TIME_EPSILON = 1e-6  # s; absorbs floating-point rounding in differences of timestamps


def is_fresh(age: float, max_age: float) -> bool:
    """Return whether a report of `age` (s, the receiver's time minus its timestamp) is usable."""
    return -MAX_CLOCK_SKEW <= age <= max_age + TIME_EPSILON
