"""The monitor's list of layers. Widths and heights are terminal cells."""

import functools

from rich.segment import Segment

from partrain.ir.graph import Graph
from partrain.ir.node import Node
from partrain.models.notation import parse_model
from partrain.models.serialization import StoredNode, deserialize_graph
from partrain.ops.linear import LinearLayer
from partrain.shapes import Shape
from partrain.views.formatting import format_count, format_si, strip_keyword_arguments
from partrain.views.layer_stages import group_layers_by_stage
from partrain.views.styled_lines import Line, create_span, justify_line, render_box

_MIN_WIDTH = 28
_BORDER_WIDTH = 4


@functools.lru_cache(maxsize=1)
def render_network_panel(
    notation: str, nodes: tuple[StoredNode, ...], input_shape: Shape, max_width: int, min_height: int, max_height: int
) -> list[Line]:
    """Render the model `nodes`, or else `notation`, in the most detailed form that fits in `max_height`.

    The forms are: a row per layer; a row per layer that changes the shape; a row per stage, if need be without the
    middle ones.
    """
    graph = deserialize_graph(nodes, input_shape, notation) if nodes else parse_model(notation, input_shape)
    max_rows, max_text_width = max_height - 3, max_width - _BORDER_WIDTH
    groups = [[node] for node in graph.layers] if len(graph.layers) <= max_rows else _group_layers_by_shape(graph)
    if len(groups) <= max_rows:
        rows = [(_render_layer_names(group, max_text_width), group[-1].output_shape) for group in groups]
    else:
        rows = _render_stage_rows(graph, max_text_width)
    rows.insert(0, ([create_span("input", "dim")], input_shape))

    footer = f"{format_si(graph.parameter_count)} parameters"
    frozen_count = sum(node.parameter_count for node in graph.nodes if node.is_frozen)
    if frozen_count and len(long_footer := f"{footer}, {format_si(frozen_count)} frozen") <= max_text_width:
        footer = long_footer
    text_widths = (Segment.get_line_length(text) + len(str(shape)) + 2 for text, shape in rows)
    width = min(max(_MIN_WIDTH, max(len(footer) + 1, *text_widths) + _BORDER_WIDTH), max_width)
    lines = [justify_line(text, [create_span(str(shape), "dim")], width - _BORDER_WIDTH) for text, shape in rows]
    if (excess_count := len(lines) - max_rows) > 1:
        start = 1 + max_rows // 2
        lines[start : start + excess_count] = [[create_span(f"⋮ {excess_count} more stages", "dim")]]
    title = [create_span("network", "bold")]
    if width >= _MIN_WIDTH:
        title.append(create_span(f"  {format_count(len(graph.layers), 'layer')}", "dim"))
    return render_box(title, lines, width, max(len(lines) + 2, min_height), footer)


def _group_layers_by_shape(graph: Graph) -> list[list[Node]]:
    """Append each layer that has no weight matrix and keeps its input's shape to the group before it."""
    groups: list[list[Node]] = []
    for node in graph.layers:
        keeps_shape = node.input_shapes == (node.output_shape,) and not isinstance(node.op, LinearLayer)
        if keeps_shape and groups and groups[-1][0].depth == node.depth:
            groups[-1].append(node)
        else:
            groups.append([node])
    return groups


def _render_layer_names(nodes: list[Node], width: int) -> Line:
    """Use the longest form that fits: full names, names without keyword arguments, or the first name and a count."""
    indent, full_names = " " * nodes[0].depth, [node.title for node in nodes]
    short_names = [strip_keyword_arguments(name) for name in full_names]
    available_width = width - len(indent) - len(str(nodes[-1].output_shape)) - 1
    fallback = short_names[:1] + [f"+{len(nodes) - 1}"] * (len(nodes) > 1)
    fitting_forms = (names for names in (full_names, short_names) if len(" ".join(names)) <= available_width)
    first_name, *other_names = next(fitting_forms, fallback)
    style = "cyan" if isinstance(nodes[0].op, LinearLayer) else "none"
    return [create_span(indent + first_name, style), *(create_span(f" {name}") for name in other_names)]


def _render_stage_rows(graph: Graph, width: int) -> list[tuple[Line, Shape]]:
    """Return each stage's text and output shape. The text has as many columns as fit in `width` beside the shape."""
    stages = group_layers_by_stage(graph)
    width -= 1 + max(len(str(stage.layers[-1].output_shape)) for stage in stages)
    columns = {
        "name": [stage.name for stage in stages],
        "layers": [f"{len(stage.layers):>3} {'layer' if len(stage.layers) == 1 else 'layers'}" for stage in stages],
        "parameters": [f"{format_si(stage.parameter_count):>5}" for stage in stages],
        "mode": [stage.training_mode for stage in stages],
    }

    def measure_width() -> int:
        return sum(max(map(len, cells)) + 1 for cells in columns.values() if any(cells)) - 1

    if measure_width() > width:
        columns["mode"] = [mode.replace("partly frozen", "partly") for mode in columns["mode"]]
    for name in ("parameters", "layers", "mode"):
        if measure_width() > width:
            del columns[name]
    padded = [[cell.ljust(max(map(len, cells))) for cell in cells] for cells in columns.values() if any(cells)]
    return [
        (
            [
                create_span(name, "dim" if stage.training_mode == "frozen" else "cyan"),
                create_span(" " + " ".join(details), "dim" if stage.training_mode == "frozen" else "none"),
            ],
            stage.layers[-1].output_shape,
        )
        for stage, name, *details in zip(stages, *padded, strict=True)
    ]
