"""Signal handling that lets a run save its recording before it ends."""

import signal
import threading
from typing import Any, Self

DEFAULT_HANDLERS: dict[str, Any] = {
    "SIGINT": signal.default_int_handler,
    "SIGTERM": signal.SIG_DFL,
    "SIGHUP": signal.SIG_DFL,
}


class SignalGuard:
    """Turns the first SIGINT, SIGTERM or SIGHUP into an exception, and defers the following ones.

    A deferred SIGINT is dropped, and the others raise `SystemExit` when the block ends. Handlers
    that the program installed are left alone.
    """

    def __init__(self) -> None:
        self.is_deferring = False
        self._exit_code = 0
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._signals = [
            number
            for number in signal.Signals
            if is_main_thread
            and number.name in DEFAULT_HANDLERS
            and signal.getsignal(number) is DEFAULT_HANDLERS[number.name]
        ]

    def __enter__(self) -> Self:
        for number in self._signals:
            signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        for number in self._signals:
            signal.signal(number, DEFAULT_HANDLERS[number.name])
        if self._exit_code and exception_type is None:
            raise SystemExit(self._exit_code)

    def _handle_signal(self, number: int, _: object) -> None:
        if number != signal.SIGINT:
            self._exit_code = 128 + number
        if not self.is_deferring:
            self.is_deferring = True
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(self._exit_code)
