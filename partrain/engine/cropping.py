"""Selects where the training crops of segmentation lie in their images."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from partrain.shapes import Size

_CLASS_CROP_PROBABILITY = 1 / 3
"""The probability that a crop is placed on a random class, so that a rare one is seen even in a large image."""
_EXAMINED_PIXEL_COUNT = 8192


def count_crops(sizes: NDArray[np.int64], crop_size: Size) -> NDArray[np.int64]:
    """Return how many crops an epoch takes of each image of `sizes`, (images, 2): about as many as equal its area."""
    return np.asarray((np.maximum(sizes, crop_size) / crop_size).prod(axis=1).round(), np.int64)


@dataclass(frozen=True, eq=False)
class CropSampler:
    """Places crops of `crop_size` in images of `sizes`, (images, 2).

    `masks` has their pixels' class indices, one image after the other. An index of `class_count` or more is ignored.
    """

    masks: NDArray[np.uint8]
    sizes: NDArray[np.int64]
    crop_size: Size
    class_count: int

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        return np.cumulative_sum(self.sizes.prod(axis=1), include_initial=True)

    def select_windows(self, image_indices: NDArray[np.int64], keys: NDArray[np.uint32]) -> NDArray[np.int64]:
        """Return the fields of `Window` in a new last axis, for one crop of each of `image_indices`.

        A position depends only on the image and its entry in `keys`. A crop lies inside its image, or contains it.
        """
        sizes = self.sizes[image_indices]
        corners = np.zeros_like(sizes)
        for index in map(tuple, np.argwhere((sizes != self.crop_size).any(axis=-1))):
            rng, margins = np.random.default_rng(keys[index]), sizes[index] - self.crop_size
            low, high = np.minimum(margins, 0), np.maximum(margins, 0)
            corners[index] = rng.integers(low, high, endpoint=True)
            if high.any() and rng.random() < _CLASS_CROP_PROBABILITY:
                pixels = rng.integers(sizes[index].prod(), size=_EXAMINED_PIXEL_COUNT)
                labels = self.masks[self._offsets[image_indices[index]] + pixels]
                if len(classes := np.flatnonzero(np.bincount(labels)[: self.class_count])):
                    position = np.divmod(pixels[(labels == rng.choice(classes)).argmax()], sizes[index][1])
                    corners[index] = np.clip(position - rng.integers(self.crop_size), low, high)
        return np.concatenate([self._offsets[image_indices][..., None], sizes, corners], axis=-1)
