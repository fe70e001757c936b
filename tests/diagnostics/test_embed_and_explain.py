import csv
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import partrain
from partrain.cli.main import main
from partrain.training import embedding
from tests.finetuning.samples import create_images


def create_spots(count, seed):
    """Return dark images with a red or a green square at a random position, the color, and the square's mask."""
    rng = np.random.default_rng(seed)
    images, masks = rng.integers(0, 60, (count, 3, 20, 28), np.uint8), np.zeros((count, 20, 28), bool)
    for index, (row, column) in enumerate(rng.integers(0, (15, 23), (count, 2))):
        masks[index, row : row + 5, column : column + 5] = True
        images[index, index % 2][masks[index]] = 250
    return images, np.take(["red", "green"], np.arange(count) % 2), masks


def train_on_spots(directory, layers, **options):
    images, labels, _ = create_spots(200, 0)
    options = {"epochs": 6, "batch_size": 32, "lr": 0.03, "workers": 1, "quiet": True} | options
    return partrain.train((images, labels), model=layers, run=directory, **options)


@pytest.fixture(scope="module")
def spot_run(tmp_path_factory):
    return train_on_spots(tmp_path_factory.mktemp("spots"), "conv(8,3,pad=same) relu avgpool(all) dense(classes)")


def test_head_applied_to_embeddings_gives_the_outputs(spot_run):
    images, _, _ = create_spots(50, 1)
    checkpoint = spot_run.model.checkpoint
    logits = spot_run.model.embed(images) @ checkpoint.weights["3/kernel"].T + checkpoint.weights["3/bias"].ravel()
    expected = np.exp(logits / checkpoint.temperature)
    np.testing.assert_allclose(spot_run.model.outputs(images), expected / expected.sum(axis=1)[:, None], atol=1e-4)


def test_input_of_a_convolutional_head_is_averaged():
    model = train_on_spots("run", "conv(4,1) conv(classes,1) avgpool(all)", normalize="none", epochs=0).model
    images, _, _ = create_spots(5, 1)
    weights = model.checkpoint.weights
    expected = images.mean(axis=(2, 3)) @ weights["0/kernel"][:, :, 0, 0].T + weights["0/bias"].ravel()
    np.testing.assert_allclose(model.embed(images), expected, rtol=1e-4, atol=1e-4)


def test_heatmap_peaks_on_the_object_of_the_target_class(spot_run):
    (first, second), _, masks = create_spots(2, 3)
    assert not (masks[0] & masks[1]).any()
    both = np.maximum(first, second)[None]
    for target, mask in zip(["red", "green"], masks, strict=True):
        heatmap = spot_run.model.explain(both, target=target)[0]
        assert heatmap.shape == mask.shape and heatmap.min() >= 0 and heatmap.max() == 1
        assert mask.flat[heatmap.argmax()]


def test_results_are_independent_of_chunks_and_workers(spot_run, monkeypatch):
    images, _, _ = create_spots(75, 2)
    expected = spot_run.model.embed(images), spot_run.model.explain(images)
    monkeypatch.setattr(embedding, "_CHUNK_VALUES", 1)
    with partrain.load(spot_run.path, workers=2) as model:
        np.testing.assert_array_equal(model.embed(images), expected[0])
        np.testing.assert_allclose(model.explain(images), expected[1], atol=1e-6)
        np.testing.assert_allclose(model.explain(images[70:71]), expected[1][70:71], atol=1e-6)


def test_memory_of_heatmaps_does_not_grow_with_the_activations(spot_run, monkeypatch):
    images, _, _ = create_spots(2000, 2)
    spot_run.model.explain(images[:1])
    monkeypatch.setattr(embedding, "_CHUNK_VALUES", 2**16)
    tracemalloc.start()
    heatmaps = spot_run.model.explain(images)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The activations have 8 channels for each of the heat map's one.
    assert peak_bytes < 4 * heatmaps.nbytes


def test_bfloat16_changes_the_results_only_by_rounding(model_directory):
    images, _ = create_images(4, 64, 64)
    options = {"model": model_directory, "resolution": 64, "precision": "float32", "workers": 1, "quiet": True}
    run = partrain.train(create_images(30, 64, 64), **options)
    with partrain.load(run.path, precision="bfloat16") as model:
        expected = run.model.embed(images)
        np.testing.assert_allclose(model.embed(images), expected, atol=0.02 * expected.max())
        np.testing.assert_allclose(model.explain(images), run.model.explain(images), atol=0.05)


def test_unknown_target_is_refused(spot_run):
    with pytest.raises(partrain.InputError, match=r"'gren' is not a class.*Did you mean green"):
        spot_run.model.explain(create_spots(1, 0)[0], target="gren")


def test_model_without_hidden_layers_is_refused():
    model, images = train_on_spots("run", "dense(classes)", epochs=0).model, create_spots(1, 0)[0]
    with pytest.raises(partrain.InputError, match="no layer before its head"):
        model.embed(images)
    with pytest.raises(partrain.InputError, match="requires a convolution"):
        model.explain(images)


def test_model_that_outputs_images_is_refused():
    images = create_spots(20, 0)[0]
    options = {"model": "conv(4,1) relu conv(3,1)", "task": "regress", "epochs": 0, "quiet": True}
    model = partrain.train((images, images / 2), **options).model
    for method in model.embed, model.explain:
        with pytest.raises(partrain.InputError, match="outputs an image of 3x20x28"):
            method(images)


def test_embed_command_writes_rows_in_the_order_of_its_records(model_directory, photos):
    arguments = ["embed", str(model_directory), "--data", str(photos), "--output", "x.npy", "--records", "x.csv"]
    assert main(arguments) == 0
    with Path("x.csv").open() as file:
        records = [row["record"] for row in csv.DictReader(file)]
    assert len(records) == 60
    expected = partrain.load(model_directory).embed([photos / record for record in records])
    np.testing.assert_array_equal(np.load("x.npy"), expected, strict=True)


def test_embed_command_does_not_overwrite_its_data(model_directory, capsys):
    images, _ = create_images(3)
    np.save("x.npy", images)
    assert main(["embed", str(model_directory), "--data", "x.npy", "--output", "x.npy"]) == 2
    assert "would overwrite the input" in capsys.readouterr().err
    np.testing.assert_array_equal(np.load("x.npy"), images)


def write_images(names):
    images, _, masks = create_spots(len(names), 4)
    for name, image in zip(names, images, strict=True):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(name)
    return masks


def test_explain_command_lightens_the_object_and_can_be_repeated(spot_run):
    masks = write_images(["new/a.png", "new/b.1.bmp"])
    for _ in range(2):
        assert main(["explain", str(spot_run.path), "--data", "new", "--output", "maps/first"]) == 0
    assert sorted(path.name for path in Path("maps/first").iterdir()) == ["a.png", "b.1.png"]
    for name, mask in zip(["a.png", "b.1.png"], masks, strict=True):
        # Blue is in neither object, so it comes from the heat map.
        blue = np.asarray(Image.open(Path("maps/first", name)))[..., 2]
        assert blue[mask].mean() > blue[~mask].mean() + 20


def test_equal_stems_get_distinct_files(spot_run):
    write_images(["new/red/1.png", "new/red/1.bmp", "new/red/1-2.png", "new/green/1.png"])
    assert main(["explain", str(spot_run.path), "--data", "new", "--output", "maps"]) == 0
    expected = ["green-1.png", "red-1-2.png", "red-1-3.png", "red-1.png"]
    assert sorted(path.name for path in Path("maps").iterdir()) == expected


@pytest.mark.parametrize(("data", "output"), [("new", "new"), ("new", "new/maps"), ("new/a.png", "new"), ("new", "b")])
def test_explain_command_neither_replaces_nor_adds_samples(spot_run, data, output, capsys):
    write_images(["new/a.png"])
    shutil.copytree("new", "b")
    expected = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert main(["explain", str(spot_run.path), "--data", data, "--output", output]) == 2
    assert "Choose another --output" in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == expected
