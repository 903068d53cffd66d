"""The real vehicle: the source of its measurements, its dimensions and its sensors' errors."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields

from cpcore.datatypes.report import DEFAULT_SIZES
from cpcore.utils import validation
from cpcore.utils.files import PathLike

Source = PathLike | Sequence[PathLike]

OPTION_RANGES = {
    "wheelbase": (0.1, 20),
    "antenna": (-25, 25),
    "gnss_sigma": (0, 100),
    "gnss_correlation_time": (0, 1e6),
    "speed_sigma": (0, 10),
    "steering_sigma": (0, 1),
    "steering_ratio": (1, 50),
}


@dataclass(frozen=True, eq=False)
class Vehicle:
    """`source` is a stream's URL, a log, or a list of logs on one clock (GNSS, speed, steering)."""

    source: Source
    _: KW_ONLY
    size: tuple[float, float] = DEFAULT_SIZES["car"]  # m, length and width
    wheelbase: float = 2.7  # m
    antenna: float = 0.0  # m ahead of the centre of the box
    gnss_sigma: float | None = None  # m per axis, before added noise; None is as reported
    gnss_correlation_time: float | None = None  # s; 0 is white noise, and None is unknown
    speed_sigma: float = 0.1  # m/s
    steering_sigma: float = 0.005  # rad
    steering_ratio: float | None = None  # of the steering wheel's angle to the road wheels'

    def __post_init__(self) -> None:
        sides = validation.check_array("size", self.size, (2,))
        vars(self)["size"] = tuple(
            validation.check_number("size", side, 0, 50, strict=True) for side in sides
        )
        for name, (low, high) in OPTION_RANGES.items():
            value = getattr(self, name)
            if value is not None or getattr(Vehicle, name) is not None:
                vars(self)[name] = validation.check_number(name, value, low, high)

    def get_options(self) -> dict[str, object]:
        """Return every field except `source`."""
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}
