"""Estimates the time left of the work that progress events describe."""

import time

_MIN_MEASURED_SECONDS = 1


class TimeLeftEstimator:
    """Extrapolates the mean rate of progress since a description's first completed unit."""

    def __init__(self) -> None:
        self._description = ""
        self._start_time, self._start_count = 0.0, 0

    def estimate_seconds(self, description: str, completed: int, total: int) -> float | None:
        """Record that `completed` of `total` units are done. Return the seconds left, or None if it is too early."""
        now = time.monotonic()
        # The time before the first unit includes compilation, which does not recur.
        if description != self._description or not 0 < self._start_count <= completed:
            self._description, self._start_time, self._start_count = description, now, completed
        if now - self._start_time < _MIN_MEASURED_SECONDS or not self._start_count < completed < total:
            return None
        return (now - self._start_time) * (total - completed) / (completed - self._start_count)
