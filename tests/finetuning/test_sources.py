"""What --model can name, and how it is adapted to the data."""

import io
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import partrain
from partrain.cli.main import main
from partrain.models import presets
from partrain.models.sources import load_pretrained_model
from tests.finetuning.samples import CLASSES, MEAN, RECIPE, STD, create_images, read_tensors, write_photos
from tests.pretrained.helpers import run_graph, run_onnx


@pytest.fixture
def local_backbone(model_directory, monkeypatch):
    """Make auto select the small model wherever it selects a backbone."""
    select_backbone, backbone = presets.select_backbone, presets.Backbone(str(model_directory), 32)
    monkeypatch.setattr(presets, "select_backbone", lambda *arguments: select_backbone(*arguments) and backbone)
    return backbone


@pytest.mark.parametrize(
    ("sample_count", "side", "expected"),
    [
        (100, 63, None),
        (100, 64, ("convnext_tiny", 128)),
        (100, 100, ("convnext_tiny", 224)),
        (499, 500, ("convnext_tiny", 288)),
        (2300, 500, ("convnext_tiny", 224)),
        (10_000, 500, ("convnext_tiny", 160)),
        (10_001, 500, ("mobilenetv3_large_100", 224)),
    ],
)
def test_auto_selects_the_backbone_and_resolution_from_the_data(sample_count, side, expected):
    backbone = presets.select_backbone(sample_count, side)
    assert (backbone and (backbone.repo_id.removeprefix("timm/").partition(".")[0], backbone.resolution)) == expected


def test_auto_fine_tunes_photos_and_shows_its_plan_first(local_backbone, photos, capsys):
    run = partrain.train(photos, run="run", auto_resume=True)
    log = capsys.readouterr().err
    assert log.index(f"start: {local_backbone.repo_id}") < log.index("expected: about") < log.index("epoch 1/1")
    assert (
        run.checkpoint.settings.items()
        >= {"model": local_backbone.repo_id, "resolution": 32, "resize": "squash"}.items()
    )
    assert (
        partrain.train(photos, run="run", auto_resume=True).results["weights_sha256"] == run.results["weights_sha256"]
    )


def test_images_of_mixed_aspect_ratios_are_cropped(model_directory, tmp_path):
    write_photos(tmp_path / "photos", 18)
    write_photos(tmp_path / "photos", 6, 80, 64)
    assert partrain.train("photos", model=model_directory).checkpoint.settings["resize"] == "crop"


def test_scratch_small_images_and_image_targets_use_random_weights(local_backbone, photos):
    images, labels = create_images(12, 64, 64)
    runs = [
        partrain.train(photos, model="scratch", epochs=0),
        partrain.train(photos, shape="3x16x16", epochs=0),
        partrain.train((images[:, :, 1:], labels), epochs=0),
        partrain.train((images, images / 255), task="regress", epochs=0),
    ]
    assert [run.checkpoint.origin for run in runs] == [None] * 4
    assert [str(run.model.graph.input_shape) for run in runs] == ["3x64x80", "3x16x16", "3x63x64", "3x64x64"]


def test_auto_offline_without_a_cached_model_names_the_alternatives(photos, tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-m", "partrain", "--data", photos]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    for text in "timm/convnext_tiny.fb_in22k", "178 MB", "apache-2.0", "--model scratch", "--model DIRECTORY":
        assert text in result.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "runs/missing"}, "runs/missing does not exist.*model.safetensors"),
        ({"model": "resnet18"}, "timm/resnet18.a1_in1k"),
        ({"freeze": 1.5}, "--freeze must be none, backbone or a fraction"),
        ({"precision": "float16"}, "--precision must be auto or float32"),
        ({"model": "lenet", "probe": "init"}, "--probe init requires a trained --model"),
        ({"model": "lenet", "normalize": "pretrained"}, "--normalize pretrained requires a trained --model"),
        ({"model": "lenet", "resize": "crop"}, "Pass --resolution or --shape"),
    ],
)
def test_invalid_options_are_refused(photos, options, message):
    with pytest.raises(partrain.InputError, match=message):
        partrain.train(photos, **options)


@pytest.mark.parametrize("keeps_statistics", [False, True])
def test_only_the_layers_after_the_frozen_fraction_change(model_directory, photos, keeps_statistics):
    options = RECIPE | {"model": model_directory, "freeze_batchnorm": keeps_statistics}
    before, after = (partrain.train(photos, **options, epochs=count).path / "checkpoint.h5" for count in (0, 1))
    first, last = read_tensors(before), read_tensors(after)
    layers = sorted({int(name.partition("/")[0]) for name in first})
    trained = {name for name in first if int(name.partition("/")[0]) in layers[len(layers) // 2 :]}
    parameters = {name for name in trained if not name.endswith(("mean", "variance"))}
    assert {name for name in first if (first[name] != last[name]).any()} == (
        parameters if keeps_statistics else trained
    )
    assert read_tensors(after, "optimizer/velocity").keys() == parameters


@pytest.mark.parametrize("channel_count", [1, 5])
def test_other_channel_counts_adapt_the_first_convolution(model_directory, channel_count):
    images, labels = create_images(30)
    images = images.take(range(channel_count), axis=1, mode="wrap")
    run = partrain.train((images, labels), model=model_directory, maps_axis="first", test=0)
    assert run.checkpoint.weights["0/kernel"].shape[1] == channel_count
    assert np.mean(run.model.predict(images) == labels) > 0.6


@pytest.mark.parametrize(("factor", "dtype"), [(1 / 255, np.float32), (257, np.uint16)])
def test_floats_and_16_bit_values_give_the_model_of_8_bit_values(model_directory, factor, dtype):
    images, labels = create_images(30)
    scaled = (images.astype(float) * factor).astype(dtype)
    expected, actual = (
        partrain.train((values, labels), model=model_directory, test=0, calibrate=False).model.outputs(values)
        for values in (images, scaled)
    )
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_values_on_an_unusual_scale_are_standardized(model_directory):
    images, labels = create_images(30)
    values = images.astype(np.uint16) * 16 + 20_000
    checkpoint = partrain.train((values, labels), model=model_directory, test=0).checkpoint
    np.testing.assert_allclose(checkpoint.mean, values.mean(axis=(0, 2, 3)), rtol=1e-5)
    np.testing.assert_allclose(checkpoint.std, values.std(axis=(0, 2, 3)), rtol=1e-5)


def test_a_run_with_the_same_classes_keeps_its_head_and_preprocessing(tuned_run, photos):
    run = partrain.train(photos, model=tuned_run.path, epochs=0, precision="float32")
    assert run.results["weights_sha256"] == tuned_run.results["weights_sha256"]
    assert run.model.graph.layout == tuned_run.model.graph.layout
    np.testing.assert_array_equal(run.model.outputs(photos), tuned_run.model.outputs(photos))


def test_held_out_samples_that_the_source_run_trained_on_are_not_scored(tuned_run, photos):
    run = partrain.train(photos, model=tuned_run.path, split_seed=1, epochs=1)
    assert run.results["test_records"] + run.results["test_copy_count"] == 12 > run.results["test_records"]
    resumed = partrain.resume(run.path, epochs=2)
    assert resumed.model.evaluate(photos).records == run.results["test_records"]


def test_a_run_with_new_classes_gets_a_new_head():
    images, labels = create_images(60, 12, 12)
    source = partrain.train((images, labels), model="conv(8,3) relu maxpool(2) dense(classes)", epochs=3)
    run = partrain.train((images, labels == "red"), model=source.path / "checkpoint.h5", freeze="backbone", epochs=2)
    assert run.results["model"] == "conv(8,3) relu maxpool(2) dense(2)"
    assert run.results["test_accuracy"] > 0.9
    np.testing.assert_array_equal(run.checkpoint.weights["0/kernel"], source.checkpoint.weights["0/kernel"])


def test_an_onnx_export_has_the_same_outputs_and_can_be_fine_tuned(tuned_run):
    images, labels = create_images(30)
    assert main(["export", str(tuned_run.path), "--output", "model.onnx"]) == 0
    np.testing.assert_allclose(run_onnx("model.onnx", images.astype("f4")), tuned_run.model.outputs(images), atol=1e-4)
    imported = partrain.load("model.onnx", precision="float32")
    np.testing.assert_allclose(imported.outputs(images), tuned_run.model.outputs(images), atol=1e-4)
    run = partrain.train((images, labels == "red"), model="model.onnx", epochs=1)
    assert run.model.outputs(images).shape == (30, 2)
    np.testing.assert_array_equal(run.checkpoint.weights["0/kernel"], tuned_run.checkpoint.weights["0/kernel"])
    assert main(["export", str(run.path), "--output", "model.onnx"]) == 2
    assert main(["export", str(run.path), "--output", "timm", "--format", "timm"]) == 2


def test_a_timm_export_has_the_same_outputs_and_spares_its_source(tuned_run, model_directory):
    images, _ = create_images(6)
    assert main(["export", str(tuned_run.path), "--output", "timm", "--format", "timm"]) == 0
    model = partrain.load("timm", precision="float32")
    assert model.classes == CLASSES
    np.testing.assert_allclose(model.outputs(images), tuned_run.model.outputs(images), atol=1e-5)
    assert main(["export", str(tuned_run.path), "--output", str(model_directory), "--format", "timm"]) == 2


def test_a_loaded_pretrained_model_uses_arrays_untouched_and_crops_images_as_timm_does(model_directory, tmp_path):
    pixels = create_images(1, 72, 90)[0][0].transpose(1, 2, 0)
    image = Image.fromarray(pixels)
    image.save(path := tmp_path / "image.png")
    # The crop fraction 0.875 scales the shorter side to 36.
    raw = np.asarray(image.resize((45, 36), Image.Resampling.BICUBIC))[None, 2:34, 6:38].transpose(0, 3, 1, 2)
    source = load_pretrained_model(str(model_directory))
    normalized = (raw - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))
    expected = np.exp(run_graph(source.graph, source.weights, normalized.astype("f4")))
    with partrain.load(model_directory, precision="float32") as model:
        for x in raw, path, path.read_bytes(), Image.open(io.BytesIO(path.read_bytes())):
            np.testing.assert_allclose(model.outputs(x), expected / expected.sum(), atol=1e-5)
        assert model.predict([path, image]).tolist() == [expected.argmax()] * 2


def test_paths_and_data_frames_train_like_a_table_whose_columns_predict_can_copy(model_directory, tmp_path, capsys):
    paths = sorted(write_photos(tmp_path / "images", 18).glob("*/*.png"))
    frame = pd.DataFrame({"Image": list(map(str, paths)), "target": [path.parent.name for path in paths]})
    frame.assign(id=[f"=A{index}" for index in range(18)]).to_csv("table.csv", index=False)
    runs = [
        partrain.train(data, model=model_directory, test=0, label_column=column)
        for data, column in (((frame.Image, frame.target), None), (frame, "target"), ("table.csv", 2))
    ]
    assert len({run.results["weights_sha256"] for run in runs}) == 1
    capsys.readouterr()
    assert (
        main(["predict", str(runs[2].path), "--data", "table.csv", "--quiet", "--columns", "ID,image,y=prediction"])
        == 0
    )
    output, errors = capsys.readouterr()
    assert (output.splitlines()[:2], errors) == (["ID,image,y", f"'=A0,{paths[0]},blue"], "")
    assert main(["predict", str(runs[2].path), "--data", "table.csv", "--columns", "other"]) == 2
    assert "confidence, Image, target" in capsys.readouterr().err
