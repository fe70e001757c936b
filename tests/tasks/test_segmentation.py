import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import partrain
from partrain.cli.main import main
from partrain.errors import InputError
from partrain.ir.graph import OUTPUT
from partrain.models.decoder import attach_decoder
from partrain.models.notation import parse_model
from partrain.models.presets import PRESETS
from partrain.models.timm_format.architectures import build_timm_graph
from partrain.shapes import Shape
from partrain.training.tiling import plan_tiles
from tests.cluster import jobs
from tests.finetuning.samples import read_tensors
from tests.reference import layers
from tests.reference.model import normalize
from tests.survival.processes import build_command
from tests.training import tiny

VALUES, IGNORED_VALUE = np.uint8([0, 40, 200]), 7
SIZES = (32, 32), (50, 70), (20, 45), (64, 33)
OPTIONS = {
    "model": "conv(8,3,pad=1) batchnorm relu conv(classes,3,pad=1)",
    "resolution": 32,
    "augment": "flip rotate(20) color(0.1)",
    "epochs": 12,
    "lr": 0.03,
    "validation": 0.2,
    "ignore_index": IGNORED_VALUE,
    "workers": 1,
}


def create_sample(size, seed=0):
    """Return a noisy RGB image (height, width, 3) of blocks whose strongest color is their class, and the classes."""
    rng = np.random.default_rng(seed)
    blocks = rng.choice(np.uint8([0, 0, 1, 2]), np.add(size, 7) // 8)
    classes = blocks.repeat(8, 0).repeat(8, 1)[: size[0], : size[1]]
    return rng.integers(0, 150, (*size, 3), np.uint8) + np.uint8(100 * np.eye(3))[classes], classes


def write_dataset(directory, create_mask, count=24):
    for name in "images", "masks":
        (directory / name).mkdir(parents=True)
    for index in range(count):
        image, classes = create_sample(SIZES[index % len(SIZES)], index)
        Image.fromarray(image).save(directory / f"images/{index:02}.png")
        create_mask(classes).save(directory / f"masks/{index:02}.png")
    return directory


def create_gray_mask(classes):
    mask = VALUES[classes]
    mask[:3] = IGNORED_VALUE
    return Image.fromarray(mask)


def create_palette_mask(classes):
    mask = Image.fromarray(np.uint8([0, 2, 5])[classes])
    mask.putpalette(bytes(range(100, 118)))
    return mask


def create_color_mask(classes):
    return Image.fromarray(np.uint8([(0, 0, 0), (255, 0, 9), (1, 2, 3)])[classes])


def read_pixels(directory, mode=None):
    return [np.asarray(Image.open(path).convert(mode)) for path in sorted(directory.iterdir())]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("blocks"), create_gray_mask)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return partrain.train(data, **OPTIONS, run=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def decoder_run(data, model_directory, tmp_path_factory):
    options = {
        "model": model_directory,
        "freeze": "backbone",
        "precision": "float32",
        "resolution": None,
        "shape": (3, 36, 50),
        "epochs": 2,
    }
    return partrain.train(data, **OPTIONS | options, run=tmp_path_factory.mktemp("decoder"))


def test_evaluate_scores_the_predicted_masks_as_scikit_learn_does(run, data, capsys, tmp_path):
    assert main(["predict", str(run.path), "--data", str(data), "--output", "out"]) == 0
    assert main(["evaluate", str(run.path), "--data", str(data), "--part", "all", "--json"]) == 0
    scores, masks, predictions = (
        json.loads(capsys.readouterr().out),
        *map(read_pixels, (data / "masks", tmp_path / "out")),
    )
    assert [mask.shape for mask in predictions] == [mask.shape for mask in masks]
    assert (tmp_path / "out/23.png").exists()
    actual, predicted = (np.concatenate([mask[3:].ravel() for mask in arrays]) for arrays in (masks, predictions))
    assert scores["mean_iou"] == pytest.approx(metrics.jaccard_score(actual, predicted, average="macro"))
    assert scores["pixel_accuracy"] == pytest.approx(metrics.accuracy_score(actual, predicted))
    for key, compute in ("iou", metrics.jaccard_score), ("dice", metrics.f1_score):
        assert [row[key] for row in scores["per_class"]] == pytest.approx(compute(actual, predicted, average=None))
    outputs = run.model.outputs(sorted((data / "images").iterdir()))
    probabilities = np.concatenate([values[:, 3:].reshape(3, -1).T for values in outputs])
    assert scores["loss"] == pytest.approx(metrics.log_loss(actual, probabilities), rel=1e-4)
    assert run.results["test_mean_iou"] > 0.85


@pytest.mark.parametrize("create_mask", [create_palette_mask, create_color_mask])
def test_predicted_masks_have_the_format_of_the_training_masks(create_mask, tmp_path):
    data = write_dataset(tmp_path / "data", create_mask)
    partrain.train(data, **OPTIONS | {"ignore_index": None}, run="run")
    for _ in range(2):
        assert main(["predict", "run", "--data", str(data / "images"), "--output", "out"]) == 0
    actual, expected = Image.open("out/01.png"), Image.open(data / "masks/01.png")
    assert actual.mode == expected.mode
    for mode in expected.mode, "RGB":
        assert np.mean(np.asarray(actual.convert(mode)) == np.asarray(expected.convert(mode))) > 0.9


@pytest.mark.parametrize("size", [(32, 32), (33, 57), (150, 101)])
def test_tiles_blend_to_the_output_of_the_whole_image(run, size):
    checkpoint, image = run.model.checkpoint, create_sample(size)[0]
    expected = normalize(image.transpose(2, 0, 1)[None], checkpoint.mean, checkpoint.std)
    for node in checkpoint.graph.nodes:
        tensors = {name: checkpoint.weights[node.get_tensor_name(name)] for name in node.parameters}
        expected, _ = layers.LAYERS[node.op.keyword](node.op, tensors, expected)
    expected = np.exp(expected) / np.exp(expected).sum(axis=1)
    np.testing.assert_allclose(run.model.outputs(Image.fromarray(image)), expected, atol=1e-4)


@pytest.mark.parametrize("length", [1, 255, 256, 257, 448, 449, 10_000])
def test_tile_weights_add_up_to_one_and_change_gradually(length):
    weights = np.zeros((len(plan := plan_tiles(length, 256)), length))
    for row, (span, values) in zip(weights, plan, strict=True):
        row[span] = values
    np.testing.assert_allclose(weights.sum(axis=0), 1, atol=1e-6)
    assert length < 300 or np.abs(np.diff(weights)).max() < 1 / 30


def test_memory_of_prediction_does_not_hold_all_probabilities(run, monkeypatch):
    monkeypatch.setattr("partrain.training.tiling._CHUNK_VALUES", 2**16)
    image, classes = create_sample((1500, 700))
    Image.fromarray(image).save("large.png")
    split = run.model._read_split("large.png", None, {})
    run.model.predict(Image.fromarray(image[:32, :32]))
    tracemalloc.start()
    [mask] = run.model.iterate_masks(split)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.mean(mask == classes) > 0.9
    assert peak_bytes < 4 * mask.size


def test_default_recipe_finds_a_foreground_of_one_percent():
    rng, masks = np.random.default_rng(0), np.zeros((40, 30, 30), np.uint8)
    for mask, (top, left) in zip(masks, rng.integers(28, size=(40, 2)), strict=True):
        mask[top : top + 3, left : left + 3] = 255
    images = rng.integers(0, 150, masks.shape, np.uint8) + masks // 3
    run = partrain.train((images, masks), task="segment", epochs=25, workers=1)
    assert run.model.checkpoint.settings["augment"] == "flip vflip"
    assert run.results["test_mean_iou"] > 0.8
    assert np.unique(run.model.predict(images)).tolist() == [0, 255]


def test_default_class_weights_are_inverse_square_roots_with_a_mean_of_one(run):
    weights, pixel_counts = np.array(run.checkpoint.loss.class_weights), run.checkpoint.summary.counts
    assert np.average(weights, weights=pixel_counts) == pytest.approx(1)
    assert np.ptp(weights * np.sqrt(pixel_counts)) < 1e-9


def test_resume_on_more_workers_matches_an_uninterrupted_run(run, data, tmp_path):
    tiny.interrupt_at_step(lambda: partrain.train(data, **OPTIONS, run="run"), 9)
    with pytest.raises(InputError, match="--resolution was 32"):
        partrain.resume("run", resolution=16)
    partrain.resume("run", workers=3)
    assert tiny.read_outcome(tmp_path / "run") == tiny.read_outcome(run.path)


@jobs.needs_mpi[0]
@jobs.needs_mpi[1]
def test_result_is_independent_of_rank_count(run, data, tmp_path):
    with jobs.Job([build_command(data=data, **OPTIONS, mpi=True, run="run")] * 3, "run") as job:
        assert job.wait(120) == 0
    assert tiny.read_outcome(tmp_path / "run") == tiny.read_outcome(run.path)


def test_frozen_backbone_keeps_its_weights(decoder_run, model_directory):
    base, actual = partrain.load(model_directory).checkpoint.weights, read_tensors(decoder_run.path / "checkpoint.h5")
    nodes = [node for node in decoder_run.checkpoint.graph.nodes if node.parameters]
    assert [node.is_frozen for node in nodes] == [not node.name.startswith("decoder") for node in nodes]
    for name in (node.get_tensor_name(name) for node in nodes if node.is_frozen for name in node.parameters):
        np.testing.assert_array_equal(actual[name], base[name])


def test_a_segmentation_run_can_start_another(decoder_run, data):
    run = partrain.train(data, model=decoder_run.path, ignore_index=IGNORED_VALUE, epochs=0, test=0)
    assert run.results["weights_sha256"] == decoder_run.results["weights_sha256"]
    with pytest.raises(InputError, match="is a segmentation run"):
        partrain.train(tiny.create_samples(), model=decoder_run.path)


def test_onnx_model_has_the_same_probabilities(decoder_run):
    onnxruntime = pytest.importorskip("onnxruntime")
    x = np.stack([create_sample((36, 50), seed)[0].transpose(2, 0, 1) for seed in range(3)])
    assert main(["export", str(decoder_run.path), "--output", "model.onnx"]) == 0
    session = onnxruntime.InferenceSession("model.onnx")
    [actual] = session.run(None, {"images": x.astype(np.float32)})
    np.testing.assert_allclose(actual, decoder_run.model.outputs(x), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["mask_values"]) == VALUES.tolist()


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("resnet18", [(64, 128), (64, 64), (128, 32), (256, 16), (512, 8)]),
        ("mobilenetv3_large_100", [(16, 128), (24, 64), (40, 32), (112, 16), (160, 8)]),
        ("convnext_atto", [(40, 64), (80, 32), (160, 16), (320, 8)]),
    ],
)
def test_decoder_reads_the_output_of_each_stage(architecture, expected):
    graph = attach_decoder(build_timm_graph(architecture, {}, Shape(3, 256, 256), 10)[0], 5)
    laterals = [n for n in graph.nodes if n.name.startswith("decoder") and not n.inputs[0].startswith("decoder")]
    assert [node.input_shape[:2] for node in reversed(laterals)] == expected
    assert graph.output_shape == (5, 256, 256)


@pytest.mark.parametrize("name", PRESETS)
def test_decoder_restores_an_odd_size_after_any_preset(name):
    graph = attach_decoder(parse_model(PRESETS[name]["model"], Shape(1, 44, 52), 3), 3)
    assert graph.output_shape == (3, 44, 52)
    assert sorted(node.layer_index for node in graph.nodes) == list(range(len(graph.nodes)))
    assert graph.outputs[OUTPUT] == graph.nodes[-1].name


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("predict --data DATA", "Pass --output DIRECTORY"),
        ("predict --data DATA --output masks.csv", "has the suffix .csv"),
        ("predict --data DATA --output out --probabilities", "--probabilities applies to a CSV table"),
        ("predict --data DATA --output DATA/masks", "would be a sample"),
        ("export --output out --format timm", "Use --format onnx"),
    ],
)
def test_outputs_that_do_not_fit_masks_are_refused(decoder_run, data, arguments, expected, capsys, tmp_path):
    assert main([*arguments.replace("DATA", str(data)).split(), str(decoder_run.path)]) == 2
    assert expected in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"loss": "mse", "task": "segment"}, "--loss mse"),
        ({"resize": "squash"}, "does not apply to segmentation"),
        ({"model": "conv(5,3,pad=same)"}, "require 3x32x32"),
        ({"model": "dense(classes)"}, "requires convolutional layers"),
    ],
)
def test_options_that_do_not_fit_masks_are_refused(data, options, expected):
    with pytest.raises(InputError, match=expected):
        partrain.train(data, **OPTIONS | options)
