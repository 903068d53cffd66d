"""Live NMEA over UDP, TCP or a serial port."""

import math
import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import parse_qs, urlsplit

from cpcore.hybrid.nmea import NmeaFeed
from cpcore.utils.extras import import_optional

LOOPBACK = "127.0.0.1"
POLL_INTERVAL = 0.05  # s for which a read blocks
RETRY_INTERVAL = 0.25  # s between attempts to reopen a connection
MAX_LINE_LENGTH = 4096  # bytes without a line end, after which they are processed as one line
URL_FORMS = "udp://:PORT, udp://INTERFACE:PORT, tcp://HOST:PORT or serial:///dev/ttyUSB0?baud=9600"


class Connection(NamedTuple):
    close: Callable[[], None]
    read: Callable[[], bytes]  # On a timeout it returns b"" or raises TimeoutError.


def parse_address(url: str) -> tuple[str, int]:
    """Return the host and port of `url`. The default host is the loopback address."""
    parts = urlsplit(url)
    with suppress(ValueError):
        if parts.netloc.isdigit() and 0 < int(parts.netloc) < 65536:
            return LOOPBACK, int(parts.netloc)
        if parts.port:
            return parts.hostname or LOOPBACK, parts.port
    raise ValueError(f"{url!r} needs a port from 1 to 65535, as in {parts.scheme}://:10110")


def create_udp_socket(host: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)


def _open_udp(url: str) -> Connection:
    host, port = parse_address(url)
    listener = create_udp_socket(host)
    try:
        listener.bind((host, port))
    except OSError:
        listener.close()
        raise
    listener.settimeout(POLL_INTERVAL)

    def read() -> bytes:
        data = listener.recv(65536)
        # A datagram may hold part of a sentence, or a whole one with no line end.
        return data + b"\n" if data[-3:-2] == b"*" else data

    return Connection(listener.close, read)


def _open_tcp(url: str) -> Connection:
    connection = socket.create_connection(parse_address(url), timeout=1.0)
    connection.settimeout(POLL_INTERVAL)

    def read() -> bytes:
        if not (data := connection.recv(65536)):
            raise ConnectionResetError("the other end closed the connection")
        return data

    return Connection(connection.close, read)


def _open_serial(url: str) -> Connection:
    parts = urlsplit(url)
    options = parse_qs(parts.query, keep_blank_values=True)
    baud = options.pop("baud", ["9600"])[-1]
    if options or not baud.isdigit() or not parts.netloc + parts.path:
        raise ValueError(f"{url!r} must look like serial:///dev/ttyUSB0?baud=9600 or serial://COM3")
    port = import_optional("serial", "hybrid").Serial(
        parts.netloc + parts.path, int(baud), timeout=POLL_INTERVAL
    )
    return Connection(port.close, lambda: port.read(port.in_waiting or 1))


OPENERS = {"udp": _open_udp, "tcp": _open_tcp, "serial": _open_serial}


class Stream(NmeaFeed):
    """A feed that a thread fills, so that nothing is lost while a step is computed.

    A dropped connection is reopened until the stream is closed. The received bytes are appended
    to `copy_path` as they arrive.
    """

    is_live = True

    def __init__(self, url: str, copy_path: Path | None = None) -> None:
        super().__init__(url)
        if (scheme := urlsplit(url).scheme) not in OPENERS:
            raise ValueError(f"a stream must be {URL_FORMS}, got {url!r}")
        self._open_connection, self._copy_path = OPENERS[scheme], copy_path
        # Arrival times and data. None marks a disconnection.
        self._chunks: queue.SimpleQueue[tuple[float, bytes | None]] = queue.SimpleQueue()
        self._stop_event, self._partial_line = threading.Event(), b""
        self._last_message_time = -math.inf  # arrival of the last fix, or report that there is none

    def __enter__(self) -> Self:
        try:
            connection = self._open_connection(self.name)
        except OSError as error:
            raise ConnectionError(f"cannot open {self.name}: {error}") from error
        self._last_message_time = time.monotonic()
        self._thread = threading.Thread(target=self._receive, args=(connection,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def has_timed_out(self, now: float, timeout: float) -> bool:
        return now - self._last_message_time > timeout

    def _receive(self, connection: Connection | None) -> None:
        while not self._stop_event.is_set():
            try:
                connection = connection or self._open_connection(self.name)
                if data := connection.read():
                    self._chunks.put((time.monotonic(), data))
                    self._append_to_copy(data)
            except TimeoutError:
                pass
            except OSError:
                if connection:
                    connection.close()
                    self._chunks.put((time.monotonic(), None))
                connection = None
                self._stop_event.wait(RETRY_INTERVAL)
        if connection:
            connection.close()

    def _append_to_copy(self, data: bytes) -> None:
        if self._copy_path:
            with suppress(OSError):  # The journal reports a disk error; this is no disconnection.
                self._copy_path.parent.mkdir(parents=True, exist_ok=True)
                with self._copy_path.open("ab") as file:
                    file.write(data)

    def poll(self, timeout: float) -> None:
        """Process the data that has arrived, waiting up to `timeout` seconds for some."""
        with suppress(queue.Empty):
            self._process_chunk(*self._chunks.get(timeout=max(timeout, 0)))
            for _ in range(self._chunks.qsize()):
                self._process_chunk(*self._chunks.get_nowait())

    def _process_chunk(self, arrival_time: float, data: bytes | None) -> None:
        text = self._partial_line + (data or b"\n")
        *lines, self._partial_line = text.replace(b"\r", b"\n").split(b"\n")
        if len(self._partial_line) > MAX_LINE_LENGTH:
            lines, self._partial_line = [*lines, self._partial_line], b""
        for line in filter(None, lines):
            fix_count, fault_count = len(self.fixes), len(self.faults)
            self.read(line, arrival_time)
            new_faults = [kind for _, kind in self.faults[fault_count:]]
            if len(self.fixes) > fix_count or "no_fix" in new_faults:
                self._last_message_time = arrival_time
        if data is None:
            self.record_fault("disconnected")
