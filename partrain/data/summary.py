"""The description of a data set that is shown before training and stored in checkpoints."""

from dataclasses import dataclass

from partrain.shapes import Shape


@dataclass(frozen=True)
class DatasetSummary:
    """A data set's source, sample shape, storage dtype, classes and split sizes."""

    source: str
    shape: Shape
    dtype: str
    classes: tuple[str, ...]
    """Empty for regression."""
    counts: tuple[int, ...]
    """The number of training samples in each class, or for segmentation of pixels."""
    train_records: int
    validation_records: int
    test_records: int
    split: str
    """A description of where the held-out samples come from."""
    guesses: tuple[str, ...]
    """Notes on what the readers inferred or ignored."""
    validation_copy_count: int = 0
    """The number of validation samples that were dropped as copies of training or test samples."""
    test_copy_count: int = 0
    """The number of test samples that were dropped as copies of training samples."""

    @property
    def records(self) -> int:
        """The number of samples in all splits."""
        return self.train_records + self.validation_records + self.test_records
