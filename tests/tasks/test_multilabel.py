import csv
import io
import json

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import partrain
from partrain.cli.main import main
from partrain.errors import InputError
from partrain.tasks.calibration import fit_label_calibration
from partrain.tasks.multilabel import MultiLabel
from partrain.tasks.probe import fit_linear_head
from tests.cluster import jobs
from tests.survival.processes import build_command
from tests.tasks.scoring import accumulate_chunks
from tests.training import tiny

LABELS = "top", "middle", "=bottom"
OPTIONS = {"model": "conv(6,3) relu dense(classes)", "batch_size": 32, "epochs": 20, "validation": 0.2, "workers": 1}


def create_samples(count, seed=0):
    """Return noise images in which each label, the last of which is rare, brightens one band of rows."""
    rng = np.random.default_rng(seed)
    y = (rng.random((count, 3)) < (0.5, 0.3, 0.1)).astype(np.uint8)
    return (rng.integers(0, 200, (count, 12, 12)) + 40 * y.repeat(4, 1)[:, :, None]).astype(np.uint8), y


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bands")
    x, y = create_samples(500)
    for index, image in enumerate(x):
        Image.fromarray(image).save(directory / f"{index}.png")
    rows = [("file", *LABELS), *((f"{index}.png", *row) for index, row in enumerate(y))]
    (directory / "labels.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    return partrain.train(table, **OPTIONS, run=tmp_path_factory.mktemp("run"))


def read_outcome(path):
    return tiny.read_outcome(path), partrain.load(path).checkpoint.thresholds


@pytest.mark.filterwarnings("ignore:No positive class")
@pytest.mark.parametrize("chunk_size", [None, 7])
def test_metrics_equal_those_of_scikit_learn(chunk_size):
    rng, thresholds = np.random.default_rng(0), (0.5, 0.3, 0.9, 0.99)
    targets = rng.random((200, 4)) < (0.5, 0.1, 0, 0)
    # Rounding creates ties.
    outputs = (0.3 * targets + 0.65 * rng.random(targets.shape)).round(1).astype(np.float32)
    task = MultiLabel(tuple("abcd"), thresholds)
    scores = accumulate_chunks(task.create_metrics(), outputs, targets, None, chunk_size)
    predicted = outputs >= np.array(thresholds)
    assert scores.mean_average_precision == pytest.approx(metrics.average_precision_score(targets, outputs))
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(targets, predicted, average="macro", zero_division=0))
    assert scores.micro_f1 == pytest.approx(metrics.f1_score(targets, predicted, average="micro"))
    assert scores.subset_accuracy == pytest.approx(metrics.accuracy_score(targets, predicted))
    expected = metrics.precision_recall_fscore_support(targets, predicted, average=None, zero_division=np.nan)
    actual = [(row.precision, row.recall, row.f1, row.records) for row in scores.per_class]
    np.testing.assert_allclose(np.array(actual, float).T, expected)


def test_thresholds_nearly_reach_the_best_f1_on_new_samples():
    def draw_samples(seed, count):
        rng = np.random.default_rng(seed)
        logits = rng.normal((0, -4, -60), (3, 1.5, 1), (count, 3))
        return logits, rng.logistic(size=logits.shape) < logits

    _, thresholds = fit_label_calibration(*draw_samples(0, 1000), fits_temperature=False)
    logits, targets = draw_samples(1, 20_000)
    for label in 0, 1:
        probabilities = 1 / (1 + np.exp(-logits[:, label]))
        precision, recall, _ = metrics.precision_recall_curve(targets[:, label], probabilities)
        best_f1 = (2 * precision * recall / (precision + recall + 1e-12)).max()
        assert metrics.f1_score(targets[:, label], probabilities >= thresholds[label]) > best_f1 - 0.04
    assert thresholds[1] < 0.3
    assert thresholds[2] == 0.5


def test_probe_equals_a_logistic_regression_per_label():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((300, 20))
    targets = features[:, :3] + rng.standard_normal((300, 3)) > (0, 1, 2)
    scaled = (features - features.mean(0)) / features.std(0).mean()
    expected = [LogisticRegression(alpha=10, tol=1e-8).fit(scaled, y).decision_function(scaled) for y in targets.T]
    actual = fit_linear_head(features, targets, 0.1, activation="sigmoid").compute_outputs(features)
    np.testing.assert_allclose(actual.T, expected, atol=0.02)


def test_evaluate_scores_what_predict_writes(run, table, capsys):
    assert main(["predict", str(run.path), "--data", str(table), "--probabilities", "--verbatim"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert main(["evaluate", str(run.path), "--data", str(table), "--part", "all", "--json"]) == 0
    scores, y = json.loads(capsys.readouterr().out), create_samples(500)[1]
    probabilities = np.array([[row[label] for label in LABELS] for row in rows], float)
    predicted = [[label in row["prediction"].split(";") for label in LABELS] for row in rows]
    assert scores["mean_average_precision"] == pytest.approx(metrics.average_precision_score(y, probabilities))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(y, predicted, average="macro"))
    assert scores["loss"] == pytest.approx(metrics.log_loss(y.ravel(), probabilities.ravel()), rel=1e-4)
    assert run.results["test_mean_average_precision"] > 0.7
    columns = [LABELS.index(name) for name in run.model.classes]
    np.testing.assert_array_equal(run.model.predict(create_samples(500)[0]), np.array(predicted)[:, columns])


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_weights_and_thresholds_do_not_depend_on_the_test_samples(is_pretrained, model_directory):
    options = {"model": model_directory} if is_pretrained else OPTIONS | {"validation": None}
    first, second = (partrain.train(create_samples(200), test=create_samples(50, seed), **options) for seed in (1, 2))
    assert first.results["weights_sha256"] == second.results["weights_sha256"]
    assert first.model.checkpoint.thresholds == second.model.checkpoint.thresholds != (0.5,) * 3
    assert len(first.model.checkpoint.thresholds) == 3


def test_resume_on_more_workers_matches_an_uninterrupted_run(run, table, tmp_path):
    tiny.interrupt_at_step(lambda: partrain.train(table, **OPTIONS, run="run"), 35)
    partrain.resume("run", workers=3)
    assert read_outcome(tmp_path / "run") == read_outcome(run.path)


@jobs.needs_mpi[0]
@jobs.needs_mpi[1]
def test_result_is_independent_of_rank_count(run, table, tmp_path):
    with jobs.Job([build_command(data=table, **OPTIONS, mpi=True, run="run")] * 2, "run") as job:
        assert job.wait(120) == 0
    assert read_outcome(tmp_path / "run") == read_outcome(run.path)


def test_onnx_model_has_the_same_probabilities_and_thresholds(run):
    onnxruntime, x = pytest.importorskip("onnxruntime"), create_samples(9)[0]
    assert main(["export", str(run.path), "--output", "model.onnx"]) == 0
    session = onnxruntime.InferenceSession("model.onnx")
    [actual] = session.run(None, {"images": x[:, None].astype(np.float32)})
    np.testing.assert_allclose(actual, run.model.outputs(x), atol=1e-5)
    thresholds = json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])
    np.testing.assert_array_equal(actual >= thresholds, run.model.predict(x))


@pytest.mark.parametrize("options", [{"loss": "dice"}, {"class_weights": "balanced"}])
def test_options_of_other_tasks_are_refused(table, options):
    with pytest.raises(InputError, match="does not apply to multi-label"):
        partrain.train(table, **options)


@pytest.mark.parametrize(
    ("command", "name"), [("predict", "mask.png"), ("predict", "a.NPY"), ("predict", "a.csv.gz"), ("export", "a.csv")]
)
def test_output_with_the_suffix_of_another_format_is_refused(run, table, command, name, capsys, tmp_path):
    assert main([command, str(run.path), "--output", name, *["--data", str(table)] * (command == "predict")]) == 2
    assert "has the suffix" in capsys.readouterr().err
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize(("label_count", "expected"), [(2, 0.1), (3, 0)])
def test_default_smoothing_is_dropped_for_a_rare_label(label_count, expected, model_directory):
    x, y = create_samples(600)
    y[100:, 2] = 0
    run = partrain.train((x, y[:, :label_count]), model=model_directory, epochs=0, lr=0.001, probe="none")
    assert run.checkpoint.settings["label_smoothing"] == expected
