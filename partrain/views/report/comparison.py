"""Compares runs: their metrics, the settings that differ, and the variation over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from partrain.training.options import SOURCE_OPTIONS
from partrain.views.formatting import format_metric
from partrain.views.inspection import Inspection
from partrain.views.summaries import get_metric_by_split


@dataclass(frozen=True)
class SeedGroup:
    """The `run_indices` of finished runs that differ only in their seed, and "mean ± deviation" by metric name."""

    run_indices: list[int]
    statistics: dict[str, str]


def get_run_metrics(run: Inspection) -> dict[str, float]:
    """Return the metrics of `run` by names such as "test accuracy": scores first, and the test split first."""
    if run.metrics is None:
        return {}
    return {
        f"{split} {metric}": value
        for metric in (run.checkpoint.task.score_name, "loss")
        for split, value in reversed(get_metric_by_split(run.metrics, metric).items())
    }


def tabulate_metrics(runs: Sequence[Inspection]) -> dict[str, list[float | None]]:
    """Return each metric that any of `runs` has, with one value per run: None where a run lacks it."""
    run_metrics = [get_run_metrics(run) for run in runs]
    names = dict.fromkeys(name for metrics in sorted(run_metrics, key=len, reverse=True) for name in metrics)
    return {name: [metrics.get(name) for metrics in run_metrics] for name in names}


def find_differing_settings(runs: Sequence[Inspection]) -> dict[str, list[Any]]:
    """Return each setting that is not equal in all `runs`, by option name, with one value per run."""
    names = dict.fromkeys(name for run in runs for name in run.checkpoint.settings)
    settings = {name.replace("_", "-"): [run.checkpoint.settings.get(name) for run in runs] for name in names}
    differing: dict[str, list[Any]] = {
        name: values for name, values in settings.items() if any(value != values[0] for value in values)
    }
    fingerprints = [run.checkpoint.fingerprint[:12] for run in runs]
    # Equal settings do not imply equal data: in-memory arrays have no path, and a file's content can change.
    if len(set(fingerprints)) > 1 and not differing.keys() & {*SOURCE_OPTIONS, "split-seed", "shape"}:
        differing["data fingerprint"] = fingerprints
    return differing


def group_runs_by_seed(runs: Sequence[Inspection]) -> list[SeedGroup]:
    """Return each group of two or more finished `runs` that differ only in their seed. A repeated seed counts once."""
    indices_by_config: dict[str, dict[Any, int]] = {}
    for run_index, checkpoint in enumerate(run.checkpoint for run in runs):
        if checkpoint.progress.state != "unfinished" and checkpoint.history.epochs:
            # The fingerprint identifies the data, whatever its path.
            settings = sorted(item for item in checkpoint.settings.items() if item[0] not in ("seed", *SOURCE_OPTIONS))
            summary = checkpoint.summary
            split_sizes = summary.train_records, summary.validation_records, summary.test_records
            config_key = repr((settings, checkpoint.fingerprint, split_sizes))
            indices_by_config.setdefault(config_key, {}).setdefault(checkpoint.settings.get("seed"), run_index)
    groups = []
    for index_by_seed in indices_by_config.values():
        if len(run_indices := list(index_by_seed.values())) > 1:
            statistics = {}
            for name, column in tabulate_metrics([runs[index] for index in run_indices]).items():
                values = np.array(column, float)
                statistics[name] = f"{format_metric(name, values.mean())} ± {format_metric(name, values.std(ddof=1))}"
            groups.append(SeedGroup(run_indices, statistics))
    return groups
