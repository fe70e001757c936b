"""A run's training time by layer and phase."""

import sys
from dataclasses import dataclass
from typing import Self, TextIO

from rich.text import Text

from partrain.store.checkpoint import Checkpoint
from partrain.views.console import create_console
from partrain.views.formatting import escape_control_characters, format_count, strip_keyword_arguments
from partrain.views.layer_stages import group_layers_by_stage
from partrain.views.tables import create_layer_table

_PHASE_ORDER = ("forward", "input gradient", "weight gradient", "update")


@dataclass(frozen=True)
class ProfileRow:
    """The seconds of one layer by phase. Work outside any layer has `layer_index` None and the single phase ""."""

    layer_index: int | None
    name: str
    phase_seconds: dict[str, float]

    @property
    def seconds(self) -> float:
        """The sum over all phases."""
        return sum(self.phase_seconds.values())


@dataclass(frozen=True)
class Profile:
    """The `rows` of a profile, each phase's seconds summed over the layers, and the total `seconds` of all rows."""

    rows: list[ProfileRow]
    phase_seconds: dict[str, float]
    seconds: float

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, *, by_stage: bool = False) -> Self:
        """Group the nonzero timings in `checkpoint` by layer or `by_stage`, followed by work outside any layer."""
        graph = checkpoint.graph
        row_keys = {node.layer_index: (node.layer_index, strip_keyword_arguments(node.title)) for node in graph.layers}
        for stage in group_layers_by_stage(graph) if by_stage else ():
            row_keys |= {node.layer_index: (stage.layers[0].layer_index, stage.name) for node in stage.layers}
        rows: dict[object, ProfileRow] = {}
        totals: dict[str, float] = {}
        for timing in sorted(checkpoint.progress.timings, key=lambda timing: (timing.word is None, timing.word or 0)):
            if timing.seconds > 0:
                if timing.word is not None and (key := row_keys.get(timing.word)):
                    row, phase = rows.setdefault(key, ProfileRow(*key, {})), timing.name
                    totals[phase] = totals.get(phase, 0) + timing.seconds
                else:
                    row, phase = rows.setdefault(timing.name, ProfileRow(None, timing.name, {})), ""
                row.phase_seconds[phase] = row.phase_seconds.get(phase, 0) + timing.seconds
        ordered_totals = {phase: totals[phase] for phase in (*_PHASE_ORDER, *totals) if phase in totals}
        return cls(list(rows.values()), ordered_totals, sum(row.seconds for row in rows.values()))


def show_profile(checkpoint: Checkpoint, stream: TextIO | None = None) -> None:
    """Print the profile of `checkpoint` to `stream` (default: stderr), in microseconds per step."""
    console, profile = create_console(stream or sys.stderr), Profile.from_checkpoint(checkpoint)
    if not profile.rows:
        console.print("There is no profile, as the run has taken no steps.")
        return

    def format_step_time(seconds: float | None) -> str:
        microseconds = (seconds or 0) / max(checkpoint.progress.step, 1) * 1e6
        return f"{microseconds:,.{0 if microseconds > 999 else 1}f}" if microseconds else ""

    # One header line per word keeps the table within 80 columns.
    totals = {
        escape_control_characters(phase).replace(" ", "\n"): format_step_time(seconds)
        for phase, seconds in profile.phase_seconds.items()
    }
    table = create_layer_table(totals | {"all": format_step_time(profile.seconds), "share": ""})
    phases_width = sum(max(map(len, [*header.split(), total])) + 2 for header, total in totals.items())
    bar_width = min(console.width - phases_width - 50, 20)
    table.add_column(style="cyan", no_wrap=True)
    max_seconds, bar_glyph = max(row.seconds for row in profile.rows), "#" if console.options.ascii_only else "━"
    for row in profile.rows:
        table.add_row(
            "" if row.layer_index is None else str(row.layer_index),
            escape_control_characters(row.name),
            *(format_step_time(row.phase_seconds.get(phase)) for phase in profile.phase_seconds),
            format_step_time(row.seconds),
            f"{row.seconds / profile.seconds:.1%}",
            bar_glyph * round((bar_width if bar_width > 4 else 0) * row.seconds / max_seconds),
        )
    subtitle = f", in microseconds per step over {format_count(checkpoint.progress.step, 'step')}, summed over workers"
    console.print(Text("Profile", "bold cyan") + Text(subtitle, "not bold dim"), table, sep="\n")
