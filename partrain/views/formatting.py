"""Formats numbers and user text for display."""

import math
import re
import unicodedata

# Controls, lone surrogates, line and paragraph separators: a terminal would interpret them or fail to encode them.
_UNSAFE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
_DIRECTION_OVERRIDES = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def escape_control_characters(text: object) -> str:
    """Return `str(text)` on one line, with Python escapes for the characters that a terminal would interpret."""
    if (text := str(text)).isprintable():
        return text
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in _UNSAFE_CATEGORIES or character in _DIRECTION_OVERRIDES
        else character
        for character in text
    )


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length` characters by removing its middle, as long names tend to differ at the ends."""
    return text if len(text) <= max_length else f"{text[: (max_length - 3) // 2]}...{text[(3 - max_length) // 2 :]}"


def strip_keyword_arguments(layer_notation: str) -> str:
    """Remove the keyword arguments from `layer_notation`: "conv(8,3,pad=1)" becomes "conv(8,3)"."""
    return re.sub(r",\w+=.*", ")", layer_notation)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in "1 class" and "1,000 classes"."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def format_si(value: float) -> str:
    """Format `value` with at most three digits and an SI prefix, as in "950", "61.7k" and "1.2M"."""
    for prefix in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{value:.3g}{prefix}"
        value /= 1000
    return f"{value:.3g}T"


def format_duration(seconds: float) -> str:
    """Format `seconds` in its two largest units, as in "4.2s", "3m 05s" and "2h 07m"."""
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage with two decimals, or "-" if it is None or NaN."""
    return "-" if fraction is None or math.isnan(fraction) else f"{fraction:.2%}"


def format_decimal(value: float | None) -> str:
    """Format `value` with four decimals, in scientific notation outside 0.001 to 1,000, or "-" if None or NaN."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e3 else f"{value:.2e}"


def format_metric(name: str, value: float | None) -> str:
    """Format `value` as a decimal if the metric's `name` ends in "loss", otherwise as a percentage."""
    return format_decimal(value) if name.endswith("loss") else format_percent(value)
