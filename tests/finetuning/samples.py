"""Small photo sets and a small pretrained model, none of which needs a network."""

import h5py
import numpy as np
from PIL import Image

from partrain.models.timm_format.architectures import build_timm_graph
from partrain.models.timm_format.export import build_timm_files
from partrain.models.weights import create_initial_weights
from partrain.shapes import Shape

CLASSES = ("blue", "green", "red")
MEAN, STD = (120, 110, 100), (60, 62, 64)
RECIPE = {"freeze": 0.5, "optimizer": "sgd", "lr": 0.01, "schedule": "constant", "weight_decay": 0, "augment": "none"}
"""All options that together turn off what partrain adds to a recipe."""


def write_model(directory):
    """Write a ResNet with random weights, one block per stage and the input 3x32x32 in timm's format."""
    config = {"architecture": "resnet18", "model_args": {"layers": [1, 1, 1, 2], "channels": [8, 8, 16, 16]}}
    graph, _ = build_timm_graph(config["architecture"], config["model_args"], Shape(3, 32, 32), 5)
    files = build_timm_files(graph, create_initial_weights(graph, 0), config, None, MEAN, STD, crop_fraction=0.875)
    directory.mkdir(exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory


def create_images(count, height=32, width=32, seed=0):
    """Return uint8 images (count, 3, height, width) of noise in which one color is stronger, and that color's name."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    images = rng.integers(0, 170, (count, 3, 8, 8)) + 80 * (2 - labels[:, None] == np.arange(3))[..., None, None]
    rows, columns = np.arange(height) * 8 // height, np.arange(width) * 8 // width
    return images[:, :, rows][..., columns].astype(np.uint8), np.take(CLASSES, labels)


def write_photos(directory, count=60, height=64, width=80):
    """Write `create_images` as PNG files in a directory per class."""
    for index, (image, label) in enumerate(zip(*create_images(count, height, width), strict=True)):
        (directory / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(directory / label / f"{index}.png")
    return directory


def read_tensors(path, group="layers"):
    """Return the tensors under `group` of the checkpoint file `path`, as h5py reads them."""
    with h5py.File(path) as file:
        return {
            f"{index}/{name}": values[...] for index, layer in file[group].items() for name, values in layer.items()
        }


def format_flags(options):
    return [text for name, value in options.items() for text in (f"--{name.replace('_', '-')}", str(value))]
