"""Converts termination signals into a request to save and stop."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from partrain.errors import RunError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

# Launchers such as `timeout` forward a SIGINT that the whole process group has already received.
_DEBOUNCE_SECONDS = 0.05


class SignalInterrupt(KeyboardInterrupt):
    """The run was stopped by `signal_number`. `hint` is appended to the message."""

    def __init__(self, signal_number: int, hint: str = "") -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}. {hint}".strip())
        self.signal_number = signal_number


class SignalHandler:
    """A context manager in which a stop signal raises SignalInterrupt, or only sets `received` if `is_deferred`.

    A second SIGINT always raises. Outside the main thread no handler is installed, as Python does not allow it.
    With `ignore_after_stop`, signals stay ignored once one has arrived, so that the exiting process can print `hint`.
    """

    def __init__(self, *, ignore_after_stop: bool = False) -> None:
        self.received = 0
        """The number of the first signal, or 0."""
        self.is_deferred = False
        self.hint = "Nothing had been trained yet."
        """The message for the user if the run is interrupted now."""
        self._ignore_after_stop = ignore_after_stop
        self._received_time = 0.0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in STOP_SIGNALS:
                handler = signal.getsignal(signal_number)
                is_nohup = signal_number == signal.SIGHUP and handler == signal.SIG_IGN
                # None is a handler installed from C, which could not be restored.
                if handler is not None and not is_nohup:
                    self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, signal.SIG_IGN if self._ignore_after_stop and self.received else handler)
        # Libraries may suppress an interrupt or wrap it in their own exception. Only a failed save takes precedence.
        if self.received and not (self.is_deferred and isinstance(error, RunError)):
            raise SignalInterrupt(self.received, self.hint) from None

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._received_time = signal_number, time.monotonic()
            if not self.is_deferred:
                raise SignalInterrupt(signal_number)
        elif signal_number == signal.SIGINT and time.monotonic() - self._received_time > _DEBOUNCE_SECONDS:
            raise SignalInterrupt(signal_number)
