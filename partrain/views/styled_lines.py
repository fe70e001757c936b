"""Layout of styled text lines, which renders much faster than rich's tables and panels. Widths are terminal cells."""

from rich.cells import set_cell_size
from rich.segment import Segment
from rich.style import Style

from partrain.views.formatting import escape_control_characters

type Line = list[Segment]

_ASCII_TRANSLATION = str.maketrans("╭╮╰╯│─━╸…⋮·•×●○✓▁▂▃▄▅▆▇█", "++++|-=-~:-ox*-+__..::##") | {
    # A braille cell maps to a character at about the height of its dots.
    0x2800 + dots: ord("'" if not dots & 0xE4 else "." if not dots & 0x1B else ":" if dots & 0xC9 else "-")
    for dots in range(1, 256)
}


def create_span(text: str, style: str = "none") -> Segment:
    """Return `text`, with control characters escaped, as a segment in the rich `style`."""
    return Segment(escape_control_characters(text), Style.parse(style))


def fit_line(line: Line, width: int) -> Line:
    """Pad `line` to `width`, or truncate it with an ellipsis."""
    if Segment.get_line_length(line) > width > 0:
        return [*Segment.adjust_line_length(line, width - 1), create_span("…", "dim")]
    return Segment.adjust_line_length(line, max(width, 0))


def justify_line(left: Line, right: Line, width: int) -> Line:
    """Align `left` and `right` to the two ends of `width`, truncating `left` if both do not fit."""
    return [*fit_line(left, width - Segment.get_line_length(right) - 1), create_span(" "), *right]


def render_bar(fraction: float, width: int, style: str) -> Line:
    """Render a bar of `width` with `fraction` filled in `style`. The filled part is also thicker, for NO_COLOR."""
    full_cells, half_cells = divmod(int(2 * max(width, 0) * min(max(fraction, 0), 1)), 2)
    return [
        create_span("━" * full_cells + "╸" * half_cells, style),
        create_span("─" * (width - full_cells - half_cells), "dim"),
    ]


def render_box(title: Line, lines: list[Line], width: int, height: int, footer: str = "") -> list[Line]:
    """Render a `width` x `height` border, with `title` and `footer` in it, around `lines`.

    `lines` is padded or truncated to `width` - 4 columns and `height` - 2 rows.
    """
    title = fit_line(title, min(Segment.get_line_length(title), width - 6))
    top_border = " " + "─" * (width - Segment.get_line_length(title) - 5) + "╮"
    bottom_border = set_cell_size((f" {footer} ─" if footer else "").rjust(width - 2, "─"), width - 2)
    body = (lines + [[]] * height)[: height - 2]
    return [
        [create_span("╭─ ", "dim"), *title, create_span(top_border, "dim")],
        *([create_span("│ ", "dim"), *fit_line(line, width - 4), create_span(" │", "dim")] for line in body),
        [create_span(f"╰{bottom_border}╯", "dim")],
    ]


def stack_horizontally(*blocks: list[Line]) -> list[Line]:
    """Join `blocks` of equal height from left to right."""
    return [[segment for line in lines for segment in line] for lines in zip(*blocks, strict=True)]


def transliterate_line(line: Line, encoding: str) -> Line:
    """Replace drawing characters in `line` with ASCII, and others that `encoding` lacks with "?". Never widens it."""
    return [
        Segment(text.translate(_ASCII_TRANSLATION).encode(encoding, "replace").decode(encoding), style)
        for text, style, _ in line
    ]
