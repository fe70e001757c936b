"""User-facing output: the live monitor, terminal tables and the HTML report."""

import os
import sys
from contextlib import AbstractContextManager, closing, nullcontext

from partrain.training.observer import DownloadNotifier, Observer


def create_observer(quiet: bool = False) -> AbstractContextManager[Observer]:
    """Return the observer for stderr: a live monitor in a terminal or notebook, otherwise a plain-text log.

    A `quiet` one shows only the notice of a download.
    """
    if sys.stderr is None:
        return nullcontext(Observer())
    if quiet:
        return nullcontext(DownloadNotifier(shows_progress=False))
    # The imports are deferred so that logging to a file loads neither rich nor IPython.
    if type(sys.stderr).__module__.startswith("ipykernel."):
        from partrain.views.monitor import Monitor
        from partrain.views.notebook import NotebookDisplay

        return closing(Monitor(NotebookDisplay()))
    if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        from partrain.views.monitor import Monitor
        from partrain.views.terminal import TerminalDisplay

        return closing(Monitor(TerminalDisplay(sys.stderr)))
    from partrain.views.log import LogObserver

    return nullcontext(LogObserver(sys.stderr))
