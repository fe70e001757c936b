"""The loaded model of the Python API, against the float64 reference."""

import gc
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from partrain.errors import InputError
from partrain.training.model import Model, load
from partrain_workers.protocol import WorkerField
from tests.store.samples import CLASSES, compute_reference, create_checkpoint, create_images, save_run

CHECKPOINT = create_checkpoint()
X = create_images(CHECKPOINT)
Y = np.arange(len(X)) % 3
EXPECTED = compute_reference(CHECKPOINT, X, Y)
PROBABILITIES = EXPECTED.outputs.reshape(len(X), 3)


@pytest.fixture(scope="module")
def model():
    with Model(CHECKPOINT) as model:
        yield model


def get_workers(model):
    model.outputs(create_images(CHECKPOINT, 2000))
    return [psutil.Process(pid) for pid in model._engine_caches[os.getpid()].engines[None].worker_pids[1:]]


def test_outputs_match_reference_probabilities(model):
    np.testing.assert_allclose(model.outputs(X), PROBABILITIES, atol=1e-5)


@pytest.mark.parametrize(
    "x",
    [X[:, 0], X.transpose(0, 2, 3, 1), X.reshape(-1, 64), X.astype(float), np.asfortranarray(X), X.tolist()],
    ids=["no channel axis", "channels last", "flat", "float64", "Fortran order", "lists"],
)
def test_outputs_are_independent_of_array_layout(model, x):
    np.testing.assert_array_equal(model.outputs(x), model.outputs(X))


def test_sample_has_the_same_outputs_alone_and_as_a_file(model, tmp_path):
    Image.fromarray(X[3, 0]).save(path := tmp_path / "one.png")
    for x in (X[3:4], X[3, 0], path, [str(path)]):
        np.testing.assert_array_equal(model.outputs(x), model.outputs(X)[3:4])


@pytest.mark.parametrize(
    ("label_type", "labels"),
    [("str", CLASSES), ("int", (-1, 1, 70)), ("float", (0.5, 1.0, 2.0)), ("str", ("01", "1", "x"))],
)
def test_predict_preserves_the_label_type(label_type, labels):
    with Model(create_checkpoint(classes=tuple(map(str, labels)), label_type=label_type)) as model:
        np.testing.assert_array_equal(model.predict(X), np.array(labels)[PROBABILITIES.argmax(axis=1)], strict=True)


def test_evaluate_accepts_class_names(model):
    scores = model.evaluate(X, np.array(CLASSES)[Y])
    assert scores.loss == pytest.approx(EXPECTED.losses.mean(), rel=1e-5)
    assert scores.accuracy == np.mean(PROBABILITIES.argmax(axis=1) == Y)


def test_trace_has_one_entry_per_layer(model):
    entries = model.trace(X, np.array(CLASSES)[Y])
    assert len(entries) == len(CHECKPOINT.graph.layers)
    np.testing.assert_allclose(entries[0].outmaps, EXPECTED.activations[0], atol=1e-5)
    np.testing.assert_allclose(entries[0].errors, EXPECTED.activation_gradients[0], atol=1e-5)
    np.testing.assert_allclose(entries[0].delta_kernel, EXPECTED.weight_gradients["0/kernel"], atol=1e-5)


def test_regression_predicts_and_scores_values():
    checkpoint = create_checkpoint("conv(2,3,stride=2) dropout(0.1)", classes=())
    expected = compute_reference(checkpoint, X).outputs
    with Model(checkpoint) as model:
        np.testing.assert_allclose(model.predict(X), expected, atol=1e-5)
        assert model.evaluate(X, expected + 0.5).mean_absolute_error == pytest.approx(0.5, abs=1e-5)


def test_model_is_usable_after_invalid_input(model):
    for call in (
        lambda: model.outputs(np.zeros((2, 9, 9))),
        lambda: model.outputs(np.full((2, 8, 8), np.nan)),
        lambda: model.evaluate(X),
        lambda: model.evaluate(X, ["dog"] * len(X)),
    ):
        with pytest.raises(InputError):
            call()
    assert len(model.predict(X)) == len(X)


def test_non_finite_outputs_are_rejected():
    checkpoint = create_checkpoint()
    checkpoint.std[:] = 1e-30
    with Model(checkpoint) as model, pytest.raises(InputError, match="sample 1 are not finite"):
        model.predict(np.stack([np.full((8, 8), 120.0), np.full((8, 8), 1e30)]), allow_out_of_range=True)


def test_model_is_thread_safe_and_picklable(model):
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda index: model.outputs(X[index : index + 1]), range(len(X))))
    with pickle.loads(pickle.dumps(model)) as copy:
        np.testing.assert_array_equal(np.concatenate(rows), copy.outputs(X))


def test_one_image_starts_no_process():
    before = psutil.Process().children()
    with Model(CHECKPOINT) as model:
        model.predict(X[:1])
        assert set(psutil.Process().children()) <= set(before)


def test_workers_persist_between_calls_and_exit_with_the_model(tmp_path):
    model = load(save_run(tmp_path, CHECKPOINT), workers=2)
    workers = get_workers(model)
    assert len(workers) == 1 and get_workers(model) == workers
    del model
    gc.collect()
    assert not psutil.wait_procs(workers, timeout=5)[1]


def test_script_with_an_unclosed_model_exits_cleanly(tmp_path):
    script = "import sys, numpy, partrain; m = partrain.load(sys.argv[1], workers=2); m.predict(numpy.ones((99, 8, 8)))"
    # The pipes close only once every worker has exited too.
    result = subprocess.run(
        [sys.executable, "-c", script, save_run(tmp_path, CHECKPOINT)], capture_output=True, timeout=60
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_forked_process_can_use_its_parents_model(tmp_path):
    script = """
import multiprocessing, sys, numpy, partrain
model = partrain.load(sys.argv[1], workers=2)
x = numpy.random.default_rng(0).integers(256, size=(8, 500, *model.graph.input_shape))
def compute_outputs(index):
    return model.outputs(x[index])
expected = [compute_outputs(index) for index in range(8)]
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert numpy.array_equal(pool.map(compute_outputs, range(8), 1), expected)
assert numpy.array_equal(compute_outputs(0), expected[0])
"""
    subprocess.run([sys.executable, "-c", script, save_run(tmp_path, CHECKPOINT)], check=True, timeout=120)


def test_workers_outlive_the_thread_that_started_them():
    def start_workers():
        workers.extend(get_workers(model))
        engine = model._engine_caches[os.getpid()].engines[None]
        while not engine.executor.worker_fields[1, WorkerField.READY]:
            model.outputs(X)

    workers = []
    with Model(CHECKPOINT, workers=2) as model:
        thread = threading.Thread(target=start_workers)
        thread.start()
        thread.join()
        assert [get_workers(model) for _ in range(5)] == [workers] * 5


def test_results_are_independent_of_the_chunk_size(model, monkeypatch):
    x, labels = create_images(CHECKPOINT, 200), np.array(CLASSES)[np.arange(200) % 3]
    expected_outputs, expected_scores = model.outputs(x), model.evaluate(x, labels)
    monkeypatch.setattr("partrain.training.inference.CHUNK_VALUES", 1)
    np.testing.assert_array_equal(model.outputs(x), expected_outputs)
    assert model.evaluate(x, labels) == expected_scores
