"""The monitor's display in a Jupyter notebook."""

import io
from typing import Any

from IPython.display import display
from rich.console import RenderableType

from partrain.views.console import create_console
from partrain.views.styled_lines import Line
from partrain.views.svg import render_svg


class NotebookDisplay:
    """Shows each frame as an SVG cell output that is updated in place, which needs no widgets."""

    def __init__(self) -> None:
        self.console = create_console(io.StringIO())
        self.console.size = 100, 25
        self.display_handle: Any = None

    def update_frame(self, lines: list[Line]) -> None:
        """Replace the current frame with `lines`."""
        self._update_output(lines, {"image/svg+xml": render_svg(lines)} if lines else {})

    def print_message(self, message: RenderableType) -> None:
        """Replace the current frame with `message`. The next frame gets a new output below it."""
        self._update_output(self.console.render_lines(message), {})
        self.finalize_frame()

    def finalize_frame(self) -> None:
        """Make the current output permanent."""
        self.display_handle = None

    def _update_output(self, lines: list[Line], rich_formats: dict[str, str]) -> None:
        text = "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
        mime_bundle = {"text/plain": text} | rich_formats
        if self.display_handle:
            self.display_handle.update(mime_bundle, raw=True)
        elif text:
            self.display_handle = display(mime_bundle, raw=True, display_id=True)  # type: ignore[no-untyped-call]
