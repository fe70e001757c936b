"""Learning tasks. Each module defines one `Task`, and `infer_task` selects among them."""

from collections.abc import Sequence

from partrain.data.preprocessing import Preprocessing
from partrain.tasks.base import Task
from partrain.tasks.classification import Classification
from partrain.tasks.multilabel import MultiLabel
from partrain.tasks.regression import Regression
from partrain.tasks.segmentation import Segmentation


def infer_task(
    class_names: Sequence[str], preprocessing: Preprocessing, thresholds: tuple[float, ...] | None = None
) -> Task:
    """Return the task of a dataset or checkpoint, given its class names and how its targets were read.

    `thresholds` are those of a trained multi-label model.
    """
    if preprocessing.task == "multilabel":
        return MultiLabel(tuple(class_names), thresholds)
    if preprocessing.task == "segment":
        return Segmentation(tuple(class_names), preprocessing.shape)
    if preprocessing.target_shape:
        return Regression(preprocessing.target_shape)
    return Classification(tuple(class_names), tuple(preprocessing.labels(class_names)))
