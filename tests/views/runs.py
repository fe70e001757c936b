"""Data sets and command lines for the runs that the view tests display."""

import shlex

import numpy as np

from tests.training import tiny
from tests.views.statuses import UNSAFE_TEXT

CLASSES = ["$x^2$ {{ 7 * 7 }}", "</td><img src=x>", UNSAFE_TEXT]
"""Sorted by code point, which is the order of the class indices."""


def save_dataset_with_unsafe_labels(path):
    x, y = tiny.create_samples()
    np.savez(path, x=x, y=np.array(CLASSES)[y])
    return path


def create_masked_images(count, seed=0):
    """Return noisy images (count, 1, 24, 32) of blocks, and masks (count, 24, 32) whose first two rows are ignored."""
    rng = np.random.default_rng(seed)
    masks = rng.integers(0, 3, (count, 3, 4), np.uint8).repeat(8, axis=1).repeat(8, axis=2)
    images = rng.integers(0, 130, masks.shape, np.uint8) + 60 * masks
    masks[:, :2] = 255
    return images[:, None], masks


def create_long_run_arguments(directory):
    """Return shell-quoted options for a run in `directory` that takes longer than any test."""
    options = {
        "data": tiny.save_dataset(directory / "bands.npz"),
        "run": directory / "run",
        "workers": 1,
        "epochs": 10**5,
    }
    return shlex.join(f"--{name.replace('_', '-')}={value}" for name, value in (tiny.OPTIONS | options).items())
