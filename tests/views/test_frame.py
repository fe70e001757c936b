"""The monitor's layout."""

import math
import re
import time
from xml.etree import ElementTree

import pytest
from rich.cells import cell_len

from partrain.store.history import EpochMetrics
from partrain.views import formatting
from partrain.views.braille_chart import ACCURACY_SCALE, LOSS_SCALE, render_chart
from partrain.views.frame import render_frame, render_progress_line
from partrain.views.styled_lines import transliterate_line
from partrain.views.svg import render_svg
from tests.views.statuses import DEEP_MODEL, UNSAFE_TEXT, create_pretrained_status, create_status

STATUSES = {
    "typical": create_status(),
    "before the first step": create_status(step=0, history=(), losses=(), accuracies=(), worker_records=(0, 0)),
    "no epochs": create_status(
        state="finished", epochs=0, step=0, history=(), losses=(), accuracies=(), worker_records=()
    ),
    "64 workers": create_status(worker_records=tuple(range(64))),
    "1024 workers on 64 ranks": create_status(worker_records=(5,) * 1024, rank_records=(9,) * 64),
    "101 layers": create_status(model=DEEP_MODEL),
    "resnet50": create_pretrained_status("resnet50"),
    "segmentation": create_status(
        score_name="mean IoU", accuracies=(), history=(EpochMetrics(0.5, None, 1, 0.6, None, test_score=0.625),)
    ),
    "regression": create_status(accuracies=(), history=(EpochMetrics(3e7, None, 1, 0.0, None),)),
    "not finite": create_status(
        state="failed", losses=(1, math.inf, math.nan), history=(EpochMetrics(1, 0, 1, math.nan, 0),)
    ),
    "validation": create_status(history=(EpochMetrics(1, 0.5, 1, 1, 0.5, 1, 0.5),), best_epoch=1),
    "long": create_status(
        epochs=10**6, step=40 * 50_000, history=(EpochMetrics(1, 1, 1, 1, 1),) * 50_000, seconds_left=4e6
    ),
    "unsafe text": create_status(run=UNSAFE_TEXT * 3, data=UNSAFE_TEXT, notes=(UNSAFE_TEXT * 9,)),
}


def strip_styles(lines):
    return ["".join(segment.text for segment in line) for line in lines]


def render_text(status, width=80, height=23):
    return "\n".join(strip_styles(render_frame(status, width, height)))


@pytest.mark.parametrize("case", STATUSES)
def test_frame_fills_width_and_fits_height_of_any_terminal(case):
    for width in (1, 20, 50, 60, 61, 79, 80, 100, 149, 150, 200):
        for height in (1, 9, 14, 23, 60):
            lines = strip_styles(render_frame(STATUSES[case], width, height))
            assert 0 < len(lines) <= height
            assert {cell_len(line) for line in lines} == {width}
            assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize("width", [60, 80, 200])
def test_frame_shows_every_value_from_60_to_200_columns(width):
    text = render_text(create_status(notes=("Worker 1 was replaced.",)), width)
    expected_values = [
        "6x24x24",
        "6x12x12",
        "3/10",
        "25%",
        "1m 05s, 3m 15s left",
        "41,234 samples/s",
        "0.4321",
        "87.65%",
    ]
    for expected in [*expected_values, "75%", "checkpoint step 80", "Worker 1 was replaced.", "running"]:
        assert expected in text


@pytest.mark.parametrize("width", [60, 80, 200])
def test_legend_shows_names_and_metrics_of_all_three_splits(width):
    text = render_text(create_status(step=40, history=(EpochMetrics(0.1, 0.9, 1, 0.2, 0.8, 0.3, 0.7),)), width)
    for expected in (
        "train 0.1000",
        "train 90.00%",
        "test 0.2000",
        "test 80.00%",
        r"valid\w* 0.3000",
        r"valid\w* 70.00%",
    ):
        assert re.search(expected, text)


def test_rank_panel_shows_sample_fractions_and_exchange_time():
    text = render_text(create_status(rank_records=(100, 400), exchange_seconds=2.5))
    assert all(expected in text for expected in ("2 ranks", "20%", "80%", "2.5s exchanging"))


def test_many_workers_show_range_of_sample_fractions():
    assert "1.0% to 37.0% each" in render_text(create_status(worker_records=(37,) + (1,) * 63))


def test_deep_network_is_summarized_by_stage():
    rows = re.findall(
        r"│ (stage \d|head) +(\d+) layers? +\S+ +(\D*?) *(\d+x\d+x\d+)", render_text(STATUSES["resnet50"], 140, 39)
    )
    # The resolutions of ResNet-50, from He et al. (2016).
    assert [row[3].rpartition("x")[2] for row in rows] == ["112", "56", "28", "14", "7", "1"]
    assert [row[2] for row in rows] == ["frozen"] * 3 + ["partly frozen", "", ""]
    assert sum(int(row[1]) for row in rows) == len(STATUSES["resnet50"].nodes)


def test_tall_terminal_lists_every_layer():
    text = render_text(create_status(model="conv(8,3,pad=1) relu " * 13 + "dense(10)"), 140, 39)
    assert len(re.findall(r"│ (conv\(8,3,pad=1\)|relu|dense\(10\)) +\d", text)) == 27


def test_short_terminal_omits_middle_stages():
    text = render_text(STATUSES["resnet50"], 100, 14)
    assert re.findall(r"stage \d|\d more stages|head", text) == ["stage 1", "stage 2", "3 more stages", "head"]


def test_frame_shows_completed_and_current_stages():
    assert "✓ decode 1.5s  ✓ compile 12s  ● train" in render_text(create_status())


def test_end_of_epoch_shows_evaluation_instead_of_throughput():
    assert "evaluating" in render_text(create_status(step=120))
    assert "evaluating" not in render_text(create_status(step=80))


@pytest.mark.parametrize("width", [60, 80, 200])
def test_progress_line_keeps_time_left_beside_long_description(width):
    [line] = strip_styles([render_progress_line("Reading " + "/directory" * 30, 1, 4, 200, width)])
    assert "25%, 3m 20s left" in line and len(line) == width


def test_task_score_is_charted_under_its_name():
    assert re.search(r"mean IoU +• test 62.50%", render_text(STATUSES["segmentation"]))


@pytest.mark.parametrize("epoch_count", [1, 5, 300])
def test_equal_validation_and_test_metrics_both_have_markers(epoch_count):
    history = (EpochMetrics(1, 0.5, 1, 0.5, 0.8, 0.5, 0.8),) * epoch_count
    text = render_text(create_status(history=history, epochs=epoch_count, step=40 * epoch_count))
    charts = "".join(line for line in text.splitlines() if "╭" not in line)
    assert charts.count("×") == charts.count("•") >= 2


@pytest.mark.parametrize("height", [4, 9, 20])
def test_axis_labels_are_round_numbers(height):
    lines = strip_styles(render_chart([0.464, 0.737, 0.906], 1, {}, ACCURACY_SCALE, 30, height))
    labels = [label for line in lines if (label := line[:6].strip())]
    assert len(labels) >= 2 and all(re.fullmatch(r"[4-9][05]%", label) for label in labels)


def test_stale_status_shows_its_age():
    assert "no update for 2m 00s" in render_text(create_status(written_at=time.time() - 120))


def test_decreasing_loss_is_drawn_from_top_left_to_bottom_right():
    lines = strip_styles(render_chart([8, 4, 2, 1], 1, {"test": [(0.5, 8)]}, LOSS_SCALE, 17, 3))
    assert [line[:6].strip() for line in lines] == ["5", "", "1"]
    assert lines[0][7] != " " and lines[0][11] == "•" and lines[2][-1] != " "
    assert lines[2][7] == lines[0][-1] == " "


@pytest.mark.parametrize("case", ["typical", "64 workers", "resnet50", "validation"])
def test_all_drawing_characters_have_ascii_replacements(case):
    lines = strip_styles(transliterate_line(line, "ascii") for line in render_frame(STATUSES[case], 80, 23))
    assert all(line.isascii() and len(line) == 80 and "?" not in line for line in lines)


def test_svg_escapes_user_text():
    svg = ElementTree.fromstring(render_svg(render_frame(create_status(notes=(UNSAFE_TEXT,)), 100, 24)))
    assert {element.tag.partition("}")[2] for element in svg.iter()} == {"svg", "rect", "path", "text"}
    assert "<script>" in "".join(svg.itertext())


@pytest.mark.parametrize(
    ("formatter", "value", "expected"),
    [
        (formatting.format_duration, 9.96, "10s"),
        (formatting.format_duration, 59.7, "1m 00s"),
        (formatting.format_duration, 7620, "2h 07m"),
        (formatting.format_duration, 90000, "1d 01h"),
        (formatting.format_si, 61_706, "61.7k"),
        (formatting.format_si, 999_600, "1M"),
        (formatting.format_decimal, 0.00002, "2.00e-05"),
        (formatting.escape_control_characters, "a\x1b[0m\n\udcff猫", "a\\x1b[0m\\n\\udcff猫"),
    ],
)
def test_formatters_return_expected_text(formatter, value, expected):
    assert formatter(value) == expected
