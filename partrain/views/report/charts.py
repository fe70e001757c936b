"""Charts as inline SVG that uses the page's CSS colors. Legends are HTML, so no user text enters the SVG."""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import matplotlib.style
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from partrain.views.inspection import Inspection
from partrain.views.report.probabilities import PrecisionRecallCurve, ReliabilityBin
from partrain.views.summaries import get_metric_by_split

COLOR_COUNT = 8
SPLIT_COLOR_INDICES = {"train": 0, "test": 1, "validation": 2}
_LARGE_SIZE_INCHES = 5.4, 3.6
_SPLIT_LINE_STYLES = {"train": ":", "validation": "--", "test": "-"}

# Matplotlib does not accept CSS variables, so it draws with placeholder colors that are replaced in its output.
_CSS_VARIABLES = {"#000101": "muted", "#000102": "border"} | {
    f"#00020{index}": f"color-{index}" for index in range(COLOR_COUNT)
}
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 10.5,
    "text.color": "#000101",
    "axes.labelcolor": "#000101",
    "axes.edgecolor": "#000102",
    "axes.grid": True,
    "axes.xmargin": 0.01,
    "grid.color": "#000102",
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    **{f"{axis}tick.{name}.size": 0 for axis in "xy" for name in ("major", "minor")},
    **{f"{axis}tick.color": "#000101" for axis in "xy"},
}


@dataclass(frozen=True)
class Curve:
    """One series of `values` over `epochs`, with a palette `color_index` and a Matplotlib `line_style`."""

    epochs: Sequence[float]
    values: Sequence[float]
    color_index: int
    is_background: bool = False
    """Background curves are thinner, and do not set the lower limit of a score's axis."""
    line_style: str = "-"


def render_charts(runs: Sequence[Inspection]) -> dict[str, Markup]:
    """Return the loss, score and learning rate charts of `runs` by title, omitting charts without values.

    A single run has a color per split. Several runs have a color per run and a line style per split.
    """
    charts: dict[str, list[Curve]] = {"Loss": []}
    rate_curves = []
    is_single_run = len(runs) == 1
    for run_index, checkpoint in enumerate(run.checkpoint for run in runs):
        history, color_index = checkpoint.history, run_index % COLOR_COUNT
        point_epochs = [step / max(checkpoint.progress.steps_per_epoch, 1) for step in history.point_steps]
        rate_curves.append(Curve(point_epochs, [point.rate for point in history.points], color_index))
        for metric in ("loss", checkpoint.task.score_name):
            curves = charts.setdefault(metric[0].upper() + metric[1:], [])
            if (is_single_run or not history.epochs) and (metric == "loss" or checkpoint.task.has_accuracy):
                step_values = [point.loss if metric == "loss" else point.accuracy for point in history.points]
                curves.append(Curve(point_epochs, step_values, color_index, is_background=True))
            series_by_split: dict[str, dict[int, float]] = {}
            for epoch_number, epoch in enumerate([history.probe, *history.epochs] if history.epochs else []):
                for split, value in get_metric_by_split(epoch, metric).items() if epoch else ():
                    # The probe's training figures are a score, unlike the epochs' means with smoothing and dropout.
                    if epoch_number or split != "train":
                        series_by_split.setdefault(split, {})[epoch_number] = value
            for split, series in series_by_split.items():
                epochs, values = list(series), list(series.values())
                if is_single_run:
                    curves.append(Curve(epochs, values, SPLIT_COLOR_INDICES[split]))
                else:
                    is_background = split == "train" and len(series_by_split) > 1
                    curves.append(Curve(epochs, values, color_index, is_background, _SPLIT_LINE_STYLES[split]))
    return {
        title: _render_svg(f"{title} by epoch", partial(_plot_history, title=title, curves=curves))
        for title, curves in (charts | {"Learning rate": rate_curves}).items()
        if any(curve.values for curve in curves)
    }


def render_reliability_diagram(bins: Sequence[ReliabilityBin]) -> Markup:
    """Return the accuracy of `bins` against their confidence. A dot's area grows with its number of predictions."""

    def plot(axes: Axes) -> None:
        confidences, accuracies, counts = zip(*bins, strict=True)
        axes.plot([0, 1], [0, 1], "--", color="#000101", linewidth=1)
        axes.vlines(confidences, confidences, accuracies, color="#000200", linewidth=1, alpha=0.4)
        sizes = [10 + 190 * count / max(counts) for count in counts]
        axes.scatter(confidences, accuracies, sizes, "#000200", linewidths=0, clip_on=False, zorder=3)
        _set_unit_axes(axes, "predicted probability", "observed frequency")

    return _render_svg("Reliability diagram", plot, _LARGE_SIZE_INCHES)


def render_precision_recall_curves(curves: Sequence[PrecisionRecallCurve]) -> Markup:
    """Return a chart of at most COLOR_COUNT `curves`, each in the color of its index."""

    def plot(axes: Axes) -> None:
        for index, (_, _, recalls, precisions) in enumerate(curves):
            axes.step([0, *recalls], [precisions[0], *precisions], color=f"#00020{index}", linewidth=1.5)
        _set_unit_axes(axes, "recall", "precision")

    return _render_svg("Precision-recall curves", plot, _LARGE_SIZE_INCHES)


def _set_unit_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel=x_label, ylabel=y_label, position=(0.14, 0.15, 0.82, 0.82))
    axes.tick_params(pad=7)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1))


def _plot_history(axes: Axes, title: str, curves: list[Curve]) -> None:
    for curve in curves:
        axes.plot(
            curve.epochs,
            curve.values,
            curve.line_style,
            color=f"#00020{curve.color_index}",
            marker="o" if len(curve.values) <= (1 if curve.is_background else 20) else "",
            markersize=3,
            linewidth=1 if curve.is_background else 1.7,
            alpha=0.4 if curve.is_background and curve.line_style == "-" else 1,
        )
    last_epoch = max(1, *(epoch for curve in curves for epoch in curve.epochs))
    axes.set(xlabel="epoch", xlim=(-0.015 * last_epoch, 1.015 * last_epoch))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    values = [value for curve in curves for value in curve.values]
    if title == "Loss" and max(values) > 10 * min(values) > 0:
        axes.set_yscale("log")
        tick_multiples = (1, 2, 5) if max(values) < 1000 * min(values) else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=tick_multiples, numticks=12))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    is_score = title not in ("Loss", "Learning rate")
    axes.yaxis.set_major_formatter((lambda value, _: f"{100 * value:.4g}%") if is_score else "{x:.4g}")
    if is_score:
        # The first quarter of the epochs starts near chance level, and would compress the final differences.
        late_values = [
            value
            for curve in curves
            if not curve.is_background
            for value in curve.values[(len(curve.values) + 1) // 4 :]
        ]
        min_value, max_value = min(late_values or values), max(values)
        margin = max(max_value - min_value, 0.04) / 20
        axes.set_ylim(max(min_value - 4 * margin, -margin), min(max_value + margin, 1 + margin / 2))


def _render_svg(label: str, plot: Callable[[Axes], None], size_inches: tuple[float, float] = (4.3, 3)) -> Markup:
    """Return the SVG element of the axes that `plot` fills. `label` describes it to screen readers."""
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": label}]):
        figure = Figure(figsize=size_inches)
        plot(figure.add_axes((0.15, 0.15, 0.825, 0.82)))
        buffer = io.StringIO()
        figure.savefig(
            buffer, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = buffer.getvalue().partition('viewBox="')[2]
    svg = re.sub(r"#000[12]0\d", lambda match: f"var(--{_CSS_VARIABLES[match[0]]})", svg)
    # Inline SVG needs no namespace, and the group ids would be duplicated between charts.
    svg = re.sub(r' xmlns="[^"]*"|(?<=<g) id="[^"]*"', "", svg)
    return Markup(f'<svg role="img" aria-label="{label}" viewBox="{svg}')
