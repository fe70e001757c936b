"""Renders a monitor frame as SVG. Borders, bars and braille dots become paths, so that they align in any font."""

import functools
import html
import re

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from partrain.views.styled_lines import Line

_CELL_WIDTH, _CELL_HEIGHT, _MARGIN = 9, 20, 14
_BACKGROUND_COLOR, _TEXT_COLOR, _DIM_TEXT_COLOR, _BORDER_COLOR = "#11151c", "#dfe5ee", "#8b96a7", "#3a4454"
_ANSI_COLORS = {1: "#ff7b72", 2: "#56d364", 3: "#e3b341", 5: "#f778ba", 6: "#4cc9f0"}
_FONTS = "ui-monospace,SFMono-Regular,Menlo,Consolas,'DejaVu Sans Mono',monospace"

# Relative to a cell's top left corner.
_BORDER_PATHS = {
    "│": "m4.5 0v20",
    "╭": "m4.5 20v-5.5q0-4.5 4.5-4.5",
    "╮": "m4.5 20v-5.5q0-4.5-4.5-4.5",
    "╰": "m4.5 0v5.5q0 4.5 4.5 4.5",
    "╯": "m4.5 0v5.5q0 4.5-4.5 4.5",
}
_DOT_OFFSETS = ((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3))
_TOKEN_PATTERN = re.compile(r"─+|━+| +|[╸│╭╮╰╯▁-█⠀-⣿]|[^─━ ╸│╭╮╰╯▁-█⠀-⣿]+")


def render_svg(lines: list[Line]) -> str:
    """Return an SVG document that shows `lines` (at least one) on a dark background, at 9x20 pixels per cell."""
    width = max(map(Segment.get_line_length, lines)) * _CELL_WIDTH + 2 * _MARGIN
    height = len(lines) * _CELL_HEIGHT + 2 * _MARGIN
    paths_by_stroke: dict[str, list[str]] = {}
    text_elements = []
    for row_index, line in enumerate(lines):
        x, y = _MARGIN, _MARGIN + row_index * _CELL_HEIGHT
        for segment in line:
            style = segment.style or Style()
            color = _ANSI_COLORS.get(style.color.number or 0, _TEXT_COLOR) if style.color else _TEXT_COLOR
            for token in _TOKEN_PATTERN.findall(segment.text):
                token_width = cell_len(token) * _CELL_WIDTH
                if shape := _convert_to_path(token):
                    stroke = f'stroke="{_BORDER_COLOR if style.dim else color}" {shape[0]}'
                    paths_by_stroke.setdefault(stroke, []).append(f"M{x} {y}{shape[1]}")
                elif not token.isspace():
                    font = f'fill="{_DIM_TEXT_COLOR if style.dim else color}"' + ' font-weight="700"' * bool(style.bold)
                    text_elements.append(
                        f'<text x="{x}" y="{y + 15}" textLength="{token_width}" {font}>{html.escape(token)}</text>'
                    )
                x += token_width
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
            f' font-family="{_FONTS}" font-size="15">',
            f'<rect width="{width}" height="{height}" rx="10" fill="{_BACKGROUND_COLOR}"/>',
            *(f'<path fill="none" {stroke} d="{"".join(paths)}"/>' for stroke, paths in paths_by_stroke.items()),
            *text_elements,
            "</svg>\n",
        ]
    )


@functools.lru_cache(maxsize=1024)
def _convert_to_path(token: str) -> tuple[str, str] | None:
    """Return the stroke attributes and path data for a `token` of drawing characters, or None for text."""
    glyph = token[0]
    if glyph in _BORDER_PATHS or glyph == "─":
        return "", _BORDER_PATHS.get(glyph, f"m0 10h{len(token) * _CELL_WIDTH}")
    if glyph in "━╸":
        return 'stroke-width="5"', f"m0 10h{len(token) * _CELL_WIDTH / (2 if glyph == '╸' else 1)}"
    if "▁" <= glyph <= "█":
        return f'stroke-width="{_CELL_WIDTH}"', f"m4.5 {_CELL_HEIGHT}v{(0x2580 - ord(glyph)) * _CELL_HEIGHT / 8}"
    if "⠀" <= glyph <= "⣿":
        dots = [(2.25 + 4.5 * x, 2.5 + 5 * y) for bit, (x, y) in enumerate(_DOT_OFFSETS) if ord(glyph) >> bit & 1]
        return 'stroke-width="3" stroke-linecap="round"', "".join(f"m{x} {y}h0m{-x} {-y}" for x, y in dots)
    return None
