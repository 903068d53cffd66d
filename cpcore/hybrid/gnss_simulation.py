"""Substitutes for a vehicle: a simulated log, and a log that is sent as a live stream."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from cpcore.hybrid.fix_quality import SIMULATED
from cpcore.hybrid.geodesy import Point, displace_point
from cpcore.hybrid.measurement_buffer import DAY, MAX_SPEED
from cpcore.hybrid.nmea import NmeaFeed, compute_checksum
from cpcore.hybrid.streams import create_udp_socket, parse_address
from cpcore.utils import validation
from cpcore.utils.files import PathLike, write_atomically

START_TIME = 43200.0  # s after midnight
CORRELATION_TIME = 10.0  # s, of the simulated receiver's error


def format_sentence(body: str) -> str:
    """Return the NMEA sentence with the comma-separated fields `body`, and its checksum."""
    return f"${body}*{compute_checksum(body.encode()):02X}\r\n"


def format_gga(
    seconds: float, latitude: float, longitude: float, quality: int = SIMULATED, hdop: float = 1.0
) -> str:
    """Return the GGA sentence of a fix at `seconds` after midnight."""
    minutes, hundredths = divmod(round(seconds * 100) % round(DAY * 100), 6000)
    timestamp = f"{minutes // 60:02}{minutes % 60:02}{hundredths / 100:05.2f}"
    north, east = (divmod(round(abs(angle) * 60, 6), 60) for angle in (latitude, longitude))
    position = f"{north[0]:02.0f}{north[1]:09.6f},{'NS'[bool(latitude < 0)]},"
    position += f"{east[0]:03.0f}{east[1]:09.6f},{'EW'[bool(longitude < 0)]}"
    return format_sentence(f"GPGGA,{timestamp},{position},{quality},10,{hdop:.2f},0.0,M,0.0,M,,")


def simulate_log(
    path: PathLike,
    duration: float = 30.0,
    *,
    rate: float = 1.0,
    radius: float = 20.0,
    speed: float = 6.0,
    error: float = 0.3,
    center: Point = (48.0, 11.0),
    seed: int = 0,
) -> Path:
    """Write `rate` GGA sentences a second, of anticlockwise laps about (latitude, longitude).

    The fixes have a Gauss-Markov error of `error` metres per axis, which is also their HDOP.
    Their quality field marks them as simulated.
    """
    duration = validation.check_number("duration", duration, 1, DAY)
    rate = validation.check_number("rate", rate, 0.1, 50)
    radius = validation.check_number("radius", radius, 1, 1e4)
    speed = validation.check_number("speed", speed, -MAX_SPEED, MAX_SPEED)
    error = validation.check_number("error", error, 0)
    latitude, longitude = validation.check_array("center", center, (2,)).tolist()
    times = np.arange(int(duration * rate) + 1) / rate
    errors = np.random.default_rng(seed).normal(0, error, (len(times), 2))
    correlation = np.exp(-1 / (rate * CORRELATION_TIME))
    for row in range(1, len(errors)):
        errors[row] = correlation * errors[row - 1] + np.sqrt(1 - correlation**2) * errors[row]
    points = radius * np.exp(1j * speed / radius * times) + errors @ (1, 1j)
    positions = (displace_point((latitude, longitude), point, True) for point in points.tolist())
    lines = (
        format_gga(START_TIME + elapsed, *position, hdop=max(error, 0.01))
        for elapsed, position in zip(times.tolist(), positions, strict=True)
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("".join(lines), newline="")
    return Path(path).expanduser()


@contextmanager
def broadcast(log: PathLike, url: str, *, wait: float = 1.0) -> Iterator[None]:
    """Send an NMEA log to a `udp://` address in the background, at its recorded rate.

    The first line is sent after `wait` seconds, which leaves time to start listening.
    """
    if not url.startswith("udp://"):
        raise ValueError(f"url must look like udp://:10110, got {url!r}")
    address, feed, schedule = parse_address(url), NmeaFeed(str(log)), []
    for line in Path(log).expanduser().read_bytes().splitlines():
        feed.read(line)
        schedule.append((feed.fixes[-1].time - feed.fixes[0].time if feed.fixes else 0.0, line))
    stop_event = threading.Event()
    start = time.monotonic() + validation.check_number("wait", wait, 0)

    def send_lines() -> None:
        with create_udp_socket(address[0]) as sender:
            for elapsed, line in schedule:
                if stop_event.wait(start + elapsed - time.monotonic()):
                    return
                sender.sendto(line + b"\r\n", address)

    thread = threading.Thread(target=send_lines, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
