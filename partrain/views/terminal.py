"""The monitor's display in a terminal."""

from typing import TextIO, cast

from rich.console import RenderableType
from rich.live import Live
from rich.segment import SegmentLines

from partrain.views.console import create_console
from partrain.views.progress_stream import ProgressStream
from partrain.views.styled_lines import Line, transliterate_line


class TerminalDisplay:
    """Redraws a frame in place on the terminal `stream`."""

    def __init__(self, stream: TextIO) -> None:
        self.console = create_console(cast(TextIO, ProgressStream(stream)))
        self.live = Live(console=self.console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        self.previous_size = self.console.size

    def update_frame(self, lines: list[Line]) -> None:
        """Replace the current frame with `lines`, in ASCII if the terminal's encoding is not Unicode."""
        if self.console.options.ascii_only:
            lines = [transliterate_line(line, self.console.encoding) for line in lines]
        if lines and not self.live.is_started:
            self.live.start()
            # A hidden cursor would stay hidden after SIGTSTP or SIGKILL.
            self.console.show_cursor(True)
        elif self.live.is_started and self.previous_size != self.console.size:
            # Terminals reflow the previous frame differently, so its first row is unknown.
            self.console.clear()
        self.previous_size = self.console.size
        self.live.transient = not lines
        # An empty last line holds the cursor, so that the echo of Ctrl-C cannot wrap.
        self.live.update(SegmentLines([*lines, []], new_lines=True), refresh=True)

    def print_message(self, message: RenderableType) -> None:
        """Print `message` permanently, above the frame."""
        self.console.print(message)

    def finalize_frame(self) -> None:
        """Make the current frame permanent, so that later output goes below it."""
        self.live.stop()
