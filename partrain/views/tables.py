"""Terminal tables, and the output of `inspect`."""

from typing import TYPE_CHECKING, TextIO

from rich import box
from rich.table import Table
from rich.text import Text

from partrain.ir.graph import Graph
from partrain.views.console import create_console
from partrain.views.formatting import escape_control_characters
from partrain.views.layer_stages import MAX_LISTED_LAYERS, group_layers_by_stage
from partrain.views.summaries import LabeledText, describe_dataset

if TYPE_CHECKING:
    from partrain.views.inspection import Inspection


def create_label_table(items: list[LabeledText], label_style: str = "dim") -> Table:
    """Return a table of `items`: labels in the rich `label_style` on the left, wrapped text on the right."""
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 1))
    table.add_column(style=label_style, min_width=10, no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in items:
        table.add_row(Text(escape_control_characters(label)), Text(escape_control_characters(text)))
    return table


def create_layer_table(footers: dict[str, str]) -> Table:
    """Return an empty table with columns for a layer's index and name, and one per header-to-text item of `footers`."""
    table = Table(box=box.SIMPLE, show_edge=False, show_footer=True, border_style="dim", collapse_padding=True)
    table.add_column("#", justify="right", style="dim", no_wrap=True)
    table.add_column("layer", "total", overflow="fold", min_width=12)
    for header, footer in footers.items():
        table.add_column(header, footer, justify="right", no_wrap=True)
    return table


def _create_stage_table(graph: Graph) -> Table:
    table = Table("stage", box=box.SIMPLE, show_edge=False, border_style="dim", collapse_padding=True)
    for header in ("layers", "output", "parameters", "operations"):
        table.add_column(header, justify="right", no_wrap=True)
    for stage in group_layers_by_stage(graph):
        first, last = stage.layers[0], stage.layers[-1]
        table.add_row(
            Text.assemble((stage.name, "cyan"), (f" {stage.training_mode}", "dim")),
            f"{first.layer_index}-{last.layer_index}",
            str(last.output_shape),
            f"{stage.parameter_count:,}",
            f"{stage.flop_count:,}",
        )
    return table


def show_inspection(inspection: Inspection, stream: TextIO) -> None:
    """Print the layers, data summary, progress and settings of `inspection` to `stream`."""
    graph, console = inspection.checkpoint.graph, create_console(stream)
    layer_table = create_layer_table(
        {"output": "", "parameters": f"{graph.parameter_count:,}", "operations": f"{graph.flop_count:,}"}
    )
    layer_table.add_row("", "input", str(graph.input_shape), style="dim")
    for node in graph.layers:
        name = Text("  " * node.depth + node.title, "cyan" if node.parameter_count else "")
        if node.is_frozen and node.parameter_count:
            name.append(" frozen", "dim default")
        parameter_count = f"{node.parameter_count:,}" if node.parameter_count else ""
        layer_table.add_row(
            str(node.layer_index), name, str(node.output_shape), parameter_count, f"{node.flop_count:,}"
        )
    sections = {"Layers": layer_table}
    if len(graph.layers) > MAX_LISTED_LAYERS:
        sections["Stages"] = _create_stage_table(graph)
    sections |= {
        "Data": create_label_table(describe_dataset(inspection.checkpoint.summary)),
        "Progress": create_label_table(inspection.describe_progress()),
    }
    for title, table in sections.items():
        console.print(Text(title, "bold cyan"), table, "", sep="\n")
    console.print(Text("Settings", "bold cyan") + Text(", as a file for --config", "not bold dim"))
    # Hard wrapping would break the lines when they are copied.
    console.print(inspection.config, soft_wrap=True, end="")
