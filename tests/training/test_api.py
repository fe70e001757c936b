import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel

import partrain
from partrain.store.run_directory import RunDirectory
from partrain.training.signals import STOP_SIGNALS
from tests.data.samples import WRITERS
from tests.survival.processes import ENDLESS_OPTIONS, read_progress, wait_until
from tests.training import tiny


def test_script_needs_no_main_guard_and_can_train_twice(tiny_data, uninterrupted_run, tmp_path):
    script = f"""
import partrain
print("started")
for workers in (2, 3):
    run = partrain.train({str(tiny_data)!r}, epochs=3, workers=workers, **{tiny.OPTIONS!r})
    print(run.path, run.results["weights_sha256"])
"""
    (tmp_path / "script.py").write_text(script)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True, timeout=120)
    digest = uninterrupted_run.results["weights_sha256"]
    assert output.splitlines() == ["started", f"runs/bands-1 {digest}", f"runs/bands-2 {digest}"]


def test_notebook_interrupt_saves_and_raises(tiny_data, tmp_path):
    manager, client = start_new_kernel()
    try:
        client.execute(
            f"import partrain; partrain.train({str(tiny_data)!r}, run={str(tmp_path)!r}, **{ENDLESS_OPTIONS!r})"
        )
        wait_until(lambda: (status := RunDirectory(tmp_path).read_status()) and status.step)
        manager.interrupt_kernel()
        reply = wait_until(lambda: (content := client.get_shell_msg(timeout=60)["content"]).get("ename") and content)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["ename"] == "KeyboardInterrupt"
    assert f"Saved at step {read_progress(tmp_path).step:,}." in reply["evalue"]


def test_concurrent_threads_train_to_the_same_weights(tiny_data, uninterrupted_run, tmp_path):
    with ThreadPoolExecutor() as pool:
        runs = list(
            pool.map(lambda workers: tiny.train_model(tiny_data, run=tmp_path / workers, workers=workers), "12")
        )
    assert [tiny.read_outcome(run.path) for run in runs] == [tiny.read_outcome(uninterrupted_run.path)] * 2


def test_training_preserves_signal_handlers_random_state_and_denormals(tiny_data, tmp_path):
    def get_process_state():
        handlers = [signal.getsignal(number) for number in STOP_SIGNALS]
        return handlers, random.getstate(), str(np.random.get_state()), float(np.float32(1e-38) / np.float32(100))

    before = get_process_state()
    tiny.interrupt_at_step(lambda: tiny.train_model(tiny_data, run=tmp_path), step=2)
    assert get_process_state() == before
    partrain.resume(tmp_path, workers=1)
    assert get_process_state() == before


def test_sigterm_saves_and_raises_system_exit(tiny_data, tmp_path, capsys):
    exit_error = tiny.interrupt_at_step(
        lambda: tiny.train_model(tiny_data, run=tmp_path), 4, signal.SIGTERM, SystemExit
    )
    assert exit_error.code == 143
    assert "Saved at step 4. To continue: partrain.resume(" in capsys.readouterr().err


@pytest.mark.parametrize("convert", [np.asfortranarray, lambda x: x.astype(">f8"), lambda x: x.astype(int).tolist()])
def test_weights_are_independent_of_array_dtype_and_memory_order(uninterrupted_run, tmp_path, convert):
    x, y = tiny.create_samples()
    assert tiny.read_outcome(tiny.train_model((convert(x), y), run=tmp_path).path) == tiny.read_outcome(
        uninterrupted_run.path
    )


@pytest.mark.parametrize("file_format", ["idx", "csv", "parquet", "npz", "hdf5"])
def test_every_format_trains_to_the_same_weights(uninterrupted_run, tmp_path, file_format):
    run = tiny.train_model(WRITERS[file_format](tmp_path, *tiny.create_samples()), run=tmp_path / "run")
    assert run.results["weights_sha256"] == uninterrupted_run.results["weights_sha256"]


def test_single_sample_regression_reports_its_error_and_bias_gradient(tmp_path):
    x, y = np.tile(np.arange(1, 8), (1, 7, 1)), np.array([[[1, 4, 7], [2, 5, 8], [3, 6, 9]]])
    model = "conv(1,3,stride=2,pad=fit,bias=position,init=xavier_normal,update=normalized)"
    options = {"optimizer": "sgd", "momentum": 0, "lr": 0.1, "schedule": "constant", "normalize": "none"}
    run = partrain.train((x, y), model=model, loss="mse", epochs=200, run=tmp_path, workers=1, **options)
    assert (run.results["train_records"], run.results["test_records"]) == (1, 0)
    assert run.history["train_loss"][-1] < run.history["train_loss"][0] / 10
    error = run.model.outputs(x)[0] - y
    for sample in ((x, y), (x[0], y[0]), (x[None], y[None])):
        assert run.model.evaluate(*sample, part="all").largest_error == pytest.approx(np.abs(error).max(), abs=1e-6)
        np.testing.assert_allclose(run.model.trace(*sample)[0].delta_bias, error, atol=1e-5)


def test_run_model_matches_loaded_model(uninterrupted_run):
    x, _ = tiny.create_samples(20)
    with uninterrupted_run.model as model, partrain.load(uninterrupted_run.path) as loaded:
        np.testing.assert_array_equal(model.outputs(x), loaded.outputs(x))


def test_every_exported_name_exists():
    assert all(getattr(partrain, name) for name in dir(partrain))
    assert not hasattr(partrain, "fit")
