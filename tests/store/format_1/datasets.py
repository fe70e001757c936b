"""The synthetic data of the format 1 fixtures. RandomState's streams are the same in every NumPy release."""

import numpy as np
from PIL import Image


def write_classification_data(directory):
    """Write 90 noisy 8x8 images whose class is the index of a bright band. Return the path."""
    generator = np.random.RandomState(1)
    labels = np.arange(90) % 3
    images = generator.randint(0, 160, (90, 8, 8)).astype(np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[2 * label : 2 * label + 2] += 90
    np.savez(directory / "classification.npz", x=images, y=np.array(["ant", "bee", "cat"])[labels])
    return directory / "classification.npz"


def write_regression_data(directory):
    """Write 60 float 6x6 images with two targets each, far from mean 0 and deviation 1. Return the path."""
    values = np.random.RandomState(2).randint(0, 256, (60, 6, 6))
    targets = np.stack([values[:, :3].sum(axis=(1, 2)), values[:, :, :3].sum(axis=(1, 2))], axis=1) / 512
    np.savez(directory / "regression.npz", x=(values / 256).astype(np.float32), y=targets.astype(np.float32))
    return directory / "regression.npz"


def write_photos_data(directory):
    """Write 40 RGB PNGs of mixed sizes and aspect ratios into two class directories. Return their parent."""
    generator = np.random.RandomState(3)
    for index in range(40):
        height, width = generator.randint(10, 70, 2)
        pixels = generator.randint(0, 160, (height, width, 3)).astype(np.uint8)
        pixels[..., index % 2] += 90
        class_directory = directory / "photos" / ("red", "green")[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(class_directory / f"{index:02}.png")
    return directory / "photos"


DATA_WRITERS = {
    "classification": write_classification_data,
    "regression": write_regression_data,
    "photos": write_photos_data,
}


def read_inputs(data_path):
    """Return what the fixtures predict on: the directory of PNGs, or all images of an .npz file."""
    return data_path if data_path.is_dir() else np.load(data_path)["x"]
