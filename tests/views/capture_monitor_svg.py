"""Saves the monitor of a real `partrain --workers 8` as docs/monitor.svg. Needs tmux.

python -m tests.views.capture_monitor_svg
"""

import re
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from partrain.views.svg import render_svg
from tests.views.tmux import PARTRAIN, open_window

COLUMNS, ROWS = 100, 24


def is_nearly_finished(screen):
    return re.search(r"running.*\srun +(8[5-9]|9\d)%.*checkpoint", Text.from_ansi(screen).plain, re.DOTALL)


def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        open_window(f"{PARTRAIN} --workers 8", directory, COLUMNS, ROWS) as terminal,
    ):
        screen = terminal.wait_until(is_nearly_finished, "-e", timeout_seconds=300)
        terminal.wait_until(lambda screen: "finished" in screen)
    lines = Console(width=COLUMNS).render_lines(Text.from_ansi(screen))
    first_words = ["".join(segment.text for segment in line).split()[:1] for line in lines]
    frame = lines[first_words.index(["partrain"]) : first_words.index(["checkpoint"]) + 1]
    (Path(__file__).parents[2] / "docs/monitor.svg").write_text(render_svg(frame), "utf-8")


if __name__ == "__main__":
    main()
