"""Angles in radians."""

import math
from typing import Any

from cpcore.utils.jit import shared


@shared
def wrap_angle(angle: Any) -> Any:
    """Return `angle`, a number or an array, in [-π, π)."""
    return (angle + math.pi) % math.tau - math.pi
