"""The validity and accuracy of each GGA quality code. NMEA and CSV logs share this table."""

import math

SIMULATED = 8
UNMEASURED = (0, 6, 7)  # no fix, dead reckoning, manual input
# Assumed error in metres per axis at an HDOP of 1, from receivers' typical specifications.
SIGMA_BY_QUALITY: dict[float, float] = {
    1: 1.5,  # autonomous
    2: 0.8,  # differential
    3: 1.5,  # precise positioning service
    4: 0.02,  # RTK, fixed ambiguities
    5: 0.3,  # RTK, float ambiguities
    SIMULATED: 1.0,  # `simulate_log` writes its error as the HDOP
    9: 0.8,  # satellite-based augmentation
}
DEFAULT_GNSS_SIGMA = SIGMA_BY_QUALITY[1]  # if neither the user nor the receiver gives one
MAX_HDOP = 50.0  # larger values, such as 99.99, are placeholders


def estimate_sigma(quality: float, hdop: float) -> float:
    """Return a fix's error in metres per axis, or NaN if neither argument is known."""
    if 0 < hdop < MAX_HDOP:
        return hdop * SIGMA_BY_QUALITY.get(quality, DEFAULT_GNSS_SIGMA)
    return SIGMA_BY_QUALITY.get(quality, math.nan)
