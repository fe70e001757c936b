"""`partrain inspect` and the profile."""

import io
import json
import re
import tomllib
from dataclasses import replace

import pytest

import partrain
from partrain.cli.main import main
from partrain.models.notation import parse_model
from partrain.shapes import Shape
from partrain.store.checkpoint import Timing
from partrain.views.inspection import Inspection
from partrain.views.profile import show_profile
from partrain.views.tables import show_inspection
from tests.views.statuses import UNSAFE_TEXT


@pytest.fixture
def run_inspect(finished_run, capsys):
    def run_command(*arguments):
        capsys.readouterr()
        assert main(["inspect", str(finished_run.path), *arguments]) == 0
        return capsys.readouterr().out

    return run_command


def test_layer_table_shows_shapes_parameters_and_operations(run_inspect):
    text = run_inspect()
    assert re.search(rf"conv\(6,3,bias=none\) +6x10x10 +{6 * 9} +{2 * 600 * 9:,}", text)
    assert re.search(rf"dense\(3\) +3x1x1 +{151 * 3} +{2 * 150 * 3}", text)
    assert re.search(rf"total +{6 * 9 + 12 + 151 * 3} ", text)


def test_data_progress_and_settings_are_shown_as_text(run_inspect):
    text = " ".join(run_inspect().split())
    assert all(
        expected in text for expected in ("600 samples of 1x12x12", "finished: 2 of 2 epochs", "batch-size = 64")
    )
    assert "<script>" in text and "\x1b" not in text


def test_printed_settings_reproduce_weights(run_inspect, finished_run, tmp_path):
    (tmp_path / "same.toml").write_text(run_inspect("--settings"))
    reproduced_run = partrain.train(config=tmp_path / "same.toml", run=tmp_path / "again", workers=1)
    assert reproduced_run.results["weights_sha256"] == finished_run.results["weights_sha256"]


def test_any_path_round_trips_through_ascii_config(finished_run):
    checkpoint = replace(finished_run.checkpoint, settings={"data": UNSAFE_TEXT + '\\"\x9b\x7f😀'})
    config = replace(Inspection.from_run(finished_run.path), checkpoint=checkpoint).config
    assert config.isascii() and config.strip().isprintable()
    assert tomllib.loads(config) == checkpoint.settings


def test_json_matches_training_results(run_inspect, finished_run):
    actual = json.loads(run_inspect("--json"))
    for name in ("epochs", "steps", "classes", "best_epoch", "weights_sha256"):
        assert actual[name] == finished_run.results[name]
    assert actual["scores"]["test_accuracy"] == finished_run.results["test_accuracy"]
    assert actual["layers"][0]["output"] == [6, 10, 10]


def test_profile_of_real_run_lists_layers_and_phases(run_inspect):
    assert all(expected in run_inspect("--profile") for expected in ("forward", "conv(6,3", "update"))


def test_profile_sums_timings_by_layer_and_phase(finished_run):
    timings = [(0, "forward", 0.001), (0, "weight gradient", 0.003), (5, "forward", 0.002), (None, "update", 0.004)]
    progress = replace(finished_run.checkpoint.progress, step=100, timings=tuple(Timing(*row) for row in timings))
    show_profile(replace(finished_run.checkpoint, progress=progress), stream := io.StringIO())
    rows = [line.replace("━", "").split() for line in stream.getvalue().splitlines()]
    assert ["0", "conv(6,3)", "10.0", "30.0", "40.0", "40.0%"] in rows
    assert ["update", "40.0", "40.0%"] in rows
    assert ["total", "30.0", "30.0", "100.0"] in rows


def test_deep_network_is_also_summarized_by_stage(finished_run):
    graph = parse_model("conv(8,3,pad=1) relu " * 20 + "maxpool(2) conv(4,1) dense(3)", Shape(1, 12, 12))
    inspection = replace(
        Inspection.from_run(finished_run.path), checkpoint=replace(finished_run.checkpoint, graph=graph)
    )
    show_inspection(inspection, stream := io.StringIO())
    assert re.findall(r"^ *(stage \d|head) +(\S+) +(\S+) +(\S+)", stream.getvalue(), re.MULTILINE) == [
        ("stage 1", "0-39", "8x12x12", f"{8 * 10 + 19 * 8 * 73:,}"),
        ("stage 2", "40-41", "4x6x6", str(4 * 9)),
        ("head", "42-42", "3x1x1", str(3 * 145)),
    ]


@pytest.mark.parametrize("command", ["inspect", "monitor"])
def test_segmentation_run_shows_mean_iou(segmentation_run, command, capsys):
    assert main([command, str(segmentation_run.path)]) == 0
    assert f"mean IoU {segmentation_run.results['test_mean_iou']:.2%}" in "".join(capsys.readouterr())
