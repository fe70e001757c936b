"""The monitor in terminals, logs and notebooks, and from a second process."""

import contextlib
import io
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from jupyter_client.manager import start_new_kernel

import partrain
from partrain.cli.main import main
from partrain.store.history import EpochMetrics
from partrain.training.observer import Observer
from partrain.views.follow import follow_run
from partrain.views.log import LogObserver
from partrain.views.monitor import Monitor
from partrain.views.terminal import TerminalDisplay
from partrain.views.time_left import TimeLeftEstimator
from tests.finetuning.samples import write_model, write_photos
from tests.views.runs import create_long_run_arguments
from tests.views.statuses import UNSAFE_TEXT, create_status
from tests.views.tmux import PARTRAIN, open_window

needs_tmux = pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")

OBSERVER_SCRIPT = """
import sys
from partrain.views import create_observer
from tests.views.statuses import create_status
with create_observer() as observer:
    observer.on_progress("Reading", 1, 2)
    observer.on_note("message")
    observer.on_status(create_status())
    observer.on_epoch(create_status())
    observer.on_finish(create_status(state="finished"))
"""


@pytest.fixture(autouse=True)
def _set_subprocess_environment(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)


def capture_terminal_output(**environment):
    """Return the bytes that OBSERVER_SCRIPT writes to a pseudo-terminal, with `environment` added to its own."""
    read_fd, write_fd = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", OBSERVER_SCRIPT], stderr=write_fd, env=os.environ | environment
    ) as process:
        os.close(write_fd)
        output = b""
        with contextlib.suppress(OSError), os.fdopen(read_fd, "rb", buffering=0) as terminal:
            while chunk := terminal.read(65536):
                output += chunk
    assert process.returncode == 0, output
    return output


def test_log_has_one_plain_line_per_epoch_without_importing_rich():
    result = subprocess.run(
        [sys.executable, "-c", OBSERVER_SCRIPT + "print('rich' in sys.modules)"], capture_output=True, text=True
    )
    assert result.stdout == "False\n"
    assert all(line.isprintable() and line.isascii() for line in result.stderr.split("\n"))
    assert [line for line in result.stderr.splitlines() if line.startswith("epoch")] == [
        "epoch  2/10 | train loss 0.5000, accuracy 85.00% | test loss 0.4321, accuracy 87.65%"
        " | 41,234 samples/s | 30s, 3m 15s left"
    ]


def test_final_summary_reports_best_epoch_metrics():
    LogObserver(log := io.StringIO()).on_finish(create_status(state="finished", best_epoch=1))
    assert "test: loss 0.9000, accuracy 70.00%" in log.getvalue()


def test_final_summary_marks_training_figures_as_a_mean_unless_they_score_the_probe():
    for best_epoch, expected in (
        (1, "train: loss 1.5000, accuracy 50.00% (mean over the steps of epoch 1, not a score of the saved weights)"),
        (0, "train: loss 0.2500, accuracy 95.00%"),
    ):
        status = create_status(state="finished", best_epoch=best_epoch, probe=EpochMetrics(0.25, 0.95, 1))
        LogObserver(log := io.StringIO()).on_finish(status)
        assert expected in log.getvalue().splitlines()


def test_final_summary_of_a_probe_scores_the_saved_weights_on_training_samples(tmp_path, capsys):
    photos, model = write_photos(tmp_path / "photos"), write_model(tmp_path / "model")
    run = partrain.train(photos, model=model, freeze="backbone", workers=1, run=tmp_path / "run")
    expected = run.model.evaluate(photos, part="train")
    assert f"train: loss {expected.loss:.4f}, accuracy {expected.accuracy:.2%}" in capsys.readouterr().err.splitlines()


def test_time_left_excludes_the_delay_before_the_first_unit(monkeypatch):
    clock = SimpleNamespace(monotonic=iter([0, 30, 40, 41]).__next__)
    monkeypatch.setattr("partrain.views.time_left.time", clock)
    estimate_seconds = TimeLeftEstimator().estimate_seconds
    updates = [("Decoding", 0, 100), ("Decoding", 10, 100), ("Decoding", 40, 100), ("Embedding", 50, 100)]
    assert [estimate_seconds(*update) for update in updates] == [None, None, 20, None]


def test_both_monitors_receive_the_stages_of_a_fine_tuning_run(tmp_path):
    class StageRecorder(Observer):
        def __init__(self):
            self.current_stages, self.followed_output = [], None

        def on_stages(self, stages):
            self.current_stages += [stage.name for stage in stages if stage.seconds is None][:1]

        def on_progress(self, description, completed, total):
            if description == "Fitting the linear probe":
                monitor = Monitor(TerminalDisplay(stream := io.StringIO()))
                with mock.patch("time.sleep", side_effect=InterruptedError), contextlib.suppress(InterruptedError):
                    follow_run(tmp_path / "run", monitor)
                monitor.display.console.print(monitor.display.live.renderable)
                self.followed_output = stream.getvalue()

    recorder = StageRecorder()
    with mock.patch("partrain.views.create_observer", return_value=contextlib.nullcontext(recorder)):
        photos, model = write_photos(tmp_path / "photos"), write_model(tmp_path / "model")
        partrain.train(photos, model=model, epochs=2, workers=1, run=tmp_path / "run")
    assert recorder.current_stages == ["decode", "compile", "probe", "fine-tune"]
    assert re.search(r"✓ compile \S+  ● probe  ○ fine-tune +\n Fitting the linear probe", recorder.followed_output)


def test_log_reports_sample_fraction_of_each_rank():
    LogObserver(log := io.StringIO()).on_finish(
        create_status(state="finished", rank_records=(100, 300), exchange_seconds=2.5)
    )
    assert "ranks: 25%, 75% of the samples; 2.5s exchanging" in log.getvalue()


def test_no_color_keeps_bars_readable_by_line_thickness():
    color_pattern = rb"\x1b\[[0-9;]*3\d[0-9;]*m"
    assert re.search(color_pattern, capture_terminal_output())
    assert not re.search(color_pattern, output := capture_terminal_output(NO_COLOR="1"))
    assert "━─".encode() in re.sub(rb"\x1b\[[0-9;]*m", b"", output).replace("╸".encode(), b"")


def test_non_unicode_terminal_receives_ascii():
    output = capture_terminal_output(PYTHONIOENCODING="latin-1")
    assert output.isascii() and b"+- " in output and b"\\u" not in output


def test_dumb_terminal_receives_no_escape_codes():
    assert b"\x1b" not in capture_terminal_output(TERM="dumb")


def test_cursor_is_never_left_hidden():
    assert capture_terminal_output().partition(b"\x1b[?25l")[2].startswith(b"\x1b[?25h")


@pytest.mark.parametrize("create_observer", [LogObserver, lambda stream: Monitor(TerminalDisplay(stream))])
def test_names_with_markup_and_escape_codes_are_shown_as_text(create_observer, finished_run):
    observer = create_observer(stream := io.StringIO())
    observer.on_summary(finished_run.checkpoint.summary)
    observer.on_note(UNSAFE_TEXT)
    observer.on_finish(create_status(run=UNSAFE_TEXT, state="stopped"))
    assert stream.getvalue().count("[bold red]<script>") >= 3
    assert ":smile:" in stream.getvalue()
    assert not set(stream.getvalue()) & set("\x1b\x07\u202e")


@pytest.mark.parametrize("open_descriptors", [os.pipe, pty.openpty])
def test_closed_pipe_or_terminal_does_not_fail_process(open_descriptors):
    read_fd, write_fd = open_descriptors()
    script = OBSERVER_SCRIPT.replace("    observer.on_epoch", "    print(flush=True); input()\n    observer.on_epoch")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script + "print('done')"], stderr=write_fd, **pipes) as process:
        process.stdout.readline()
        os.close(read_fd)
        os.close(write_fd)
        assert process.communicate(b"\n")[0] == b"done\n"
    assert process.returncode == 0


def test_notebook_updates_one_svg_output_in_place(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel, client = start_new_kernel()
    messages = []
    try:
        reply = client.execute_interactive(OBSERVER_SCRIPT, output_hook=messages.append, timeout=60)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    assert not [message for message in messages if message["msg_type"] == "stream"]
    outputs = {
        message["content"]["transient"]["display_id"]: message["content"]["data"]
        for message in messages
        if message["msg_type"].endswith("display_data")
    }
    note, frame, summary = outputs.values()
    assert note == {"text/plain": " message"}
    assert "finished" in frame["image/svg+xml"]
    assert "87.65%" in summary["text/plain"]


def create_frame_predicate(columns):
    def has_one_complete_frame(screen):
        borders = [line for line in screen.splitlines() if line.startswith(("╭", "│", "╰"))]
        is_complete = screen.count("● running") == screen.count("network") == screen.count("checkpoint") == 1
        return is_complete and {len(line) for line in borders} == {columns}

    return has_one_complete_frame


@needs_tmux
def test_both_monitors_redraw_after_resize_and_report_interrupt(tmp_path):
    with open_window(f"trap : INT; {PARTRAIN} {create_long_run_arguments(tmp_path)}", tmp_path) as trainer:
        trainer.wait_until(create_frame_predicate(80))
        with open_window(f"{PARTRAIN} monitor run", tmp_path) as monitor:
            monitor.wait_until(create_frame_predicate(80))
            for columns, rows in ((60, 20), (200, 50), (80, 24)):
                for terminal in (trainer, monitor):
                    terminal.run_tmux("resize-window", "-x", columns, "-y", rows)
                for terminal in (trainer, monitor):
                    terminal.wait_until(create_frame_predicate(columns))
            trainer.run_tmux("send-keys", "C-c")
            trainer.wait_until(lambda screen: "--resume" in screen)
            monitor.wait_until(lambda screen: re.search(r"stopped +run at step", screen))


def test_monitor_follows_run_until_trainer_is_killed(tmp_path):
    with subprocess.Popen(
        shlex.split(f"{PARTRAIN} {create_long_run_arguments(tmp_path)}"), stderr=subprocess.DEVNULL
    ) as trainer:
        try:
            while not (tmp_path / "run/checkpoint.h5").exists():
                assert trainer.poll() is None
                time.sleep(0.05)
            command = shlex.split(f"{PARTRAIN} monitor run")
            monitor = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path)
            epochs = (int(line[6:].partition("/")[0]) for line in monitor.stderr if line.startswith("epoch"))
            first, second, third = next(epochs), next(epochs), next(epochs)
        finally:
            trainer.kill()
    with monitor:
        remaining_output = monitor.stderr.read()
    assert (second, third) == (first + 1, first + 2)
    assert re.search(rf"^dead: run at step .* process {trainer.pid} ", remaining_output, re.MULTILINE)
    assert monitor.returncode == 0


def test_monitor_reports_finished_run_without_modifying_files(finished_run, capsys):
    expected_mtimes = {path: path.stat().st_mtime_ns for path in finished_run.path.iterdir()}
    assert main(["monitor", str(finished_run.path)]) == 0
    assert re.search(r"^finished: .* 2 epochs in", capsys.readouterr().err, re.MULTILINE)
    assert expected_mtimes == {path: path.stat().st_mtime_ns for path in finished_run.path.iterdir()}


def test_monitor_needs_only_checkpoint_file(finished_run, tmp_path, capsys):
    shutil.copy(finished_run.path / "checkpoint.h5", tmp_path)
    assert main(["monitor", str(tmp_path)]) == 0
    assert f"{finished_run.results['test_accuracy']:.2%}" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["monitor", "inspect", "report"])
def test_directory_without_run_is_rejected(command, tmp_path, capsys):
    assert main([command, str(tmp_path)]) == 2
    assert "does not exist" in capsys.readouterr().err
