"""Renders the report's templates."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

import jinja2
from markupsafe import Markup

from partrain.data.dataset import Dataset
from partrain.errors import InputError
from partrain.training.evaluation import load_run_dataset
from partrain.training.observer import Observer
from partrain.views import formatting, layer_stages, summaries
from partrain.views.inspection import Inspection
from partrain.views.profile import Profile
from partrain.views.report import charts, comparison, findings
from partrain.views.report.analysis import ModelAnalysis, analyze_model
from partrain.views.report.overlays import get_class_color
from partrain.views.report.tensors import encode_confusion_matrix, preview_filters
from partrain.views.scores import describe_scores, list_class_columns

MAX_DETAILED_RUNS = 8
"""All runs are compared, but only this many are evaluated and get sections with images."""


@dataclass(frozen=True)
class RunDetails:
    """The content of one run's sections. If its data cannot be loaded, `analysis` is None and `data_error` says why."""

    run: Inspection
    profile: Profile
    filters: tuple[str, list[str]] | None
    analysis: ModelAnalysis | None
    data_error: str


def render_page(runs: Sequence[Inspection], data_path: str | None, observer: Observer) -> str:
    """Return the HTML report of `runs`, sending progress to `observer`. `data_path` overrides their stored path."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else formatting.escape_control_characters(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_count": formatting.format_count,
        "format_duration": formatting.format_duration,
        "format_percent": formatting.format_percent,
        "format_si": formatting.format_si,
        "format_thousands": "{:,}".format,
        "quote_shell": shlex.quote,
        "strip_keyword_arguments": formatting.strip_keyword_arguments,
        "truncate_middle": formatting.truncate_middle,
    }
    environment.globals |= {
        "charts": charts,
        "comparison": comparison,
        "describe_scores": describe_scores,
        "encode_confusion_matrix": encode_confusion_matrix,
        "findings": findings,
        "get_class_color": get_class_color,
        "layer_stages": layer_stages,
        "list_class_columns": list_class_columns,
        "format_metric": formatting.format_metric,
        "summaries": summaries,
        "zip": zip,
    }
    return environment.get_template("page.html").render(
        runs=runs,
        run_details=_collect_run_details(runs[:MAX_DETAILED_RUNS], data_path, observer),
        color_count=charts.COLOR_COUNT,
        version=version("partrain"),
    )


def _collect_run_details(runs: Sequence[Inspection], data_path: str | None, observer: Observer) -> list[RunDetails]:
    run_details: list[RunDetails] = []
    dataset: Dataset | None = None
    for run in runs:
        checkpoint, analysis, data_error = run.checkpoint, None, ""
        observer.on_progress(f"Evaluating {run.name}", len(run_details), len(runs))
        try:
            if dataset is None or dataset.fingerprint != checkpoint.fingerprint:
                dataset = load_run_dataset(checkpoint, data_path, observer.on_progress)
            analysis = analyze_model(run, dataset, observer.on_progress)
        except InputError as error:
            data_error = " ".join(str(error).splitlines())
            observer.on_note(f"The report omits the sections that need the data of {run.name}. {data_error}")
        profile = Profile.from_checkpoint(
            checkpoint, by_stage=len(checkpoint.graph.layers) > layer_stages.MAX_LISTED_LAYERS
        )
        run_details.append(RunDetails(run, profile, preview_filters(checkpoint), analysis, data_error))
    return run_details
