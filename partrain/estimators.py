"""scikit-learn estimators that train a network on images."""

import inspect
import os
import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from partrain.api import train
from partrain.data.axes import infer_square_shape
from partrain.data.options import TaskName
from partrain.data.sources import are_images
from partrain.training.model import Model
from partrain.training.options import FIELDS, MAX_SEED, OptionGroup

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags, check_array, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("partrain.estimators needs scikit-learn. Install partrain[sklearn].") from error

__all__ = ["ImageClassifier", "ImageRegressor"]

_OPTION_NAMES = (
    *(name for name, field in FIELDS.items() if field.metadata["group"] in (OptionGroup.MODEL, OptionGroup.TRAINING)),
    *("validation", "split_seed", "shape", "resolution", "resize", "maps_axis", "allow_out_of_range", "workers"),
)
_SIGNATURE = inspect.Signature(
    [
        inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY),
        inspect.Parameter("model", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None),
        *(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in (*_OPTION_NAMES, "random_state")
            if name not in ("model", "loss")
        ),
    ]
)
_MIN_IMAGE_ROW_LENGTH = 64
"""A shorter row that is no square image is read as one row of pixels. A longer one needs `shape`."""


class _ImageEstimator(BaseEstimator):  # type: ignore[misc]
    """The parameters, input validation and training that both estimators share."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        bound = _SIGNATURE.bind(self, *arguments, **options)
        bound.apply_defaults()
        for name in bound.arguments.keys() - {"self"}:
            setattr(self, name, bound.arguments[name])

    # scikit-learn reads the parameters from the signature.
    __init__.__signature__ = _SIGNATURE  # type: ignore[attr-defined]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _validate_images(self, x: Any, *, is_fitting: bool) -> Any:
        """Return `x` as a numeric array or a list of images, and record or check its number of features."""
        is_column = getattr(x, "shape", ())[1:] == (1,)
        if are_images(images := np.asarray(x).ravel() if is_column else x):
            if is_fitting:
                for name in vars(self).keys() & {"n_features_in_", "feature_names_in_"}:
                    delattr(self, name)
            return list(images)
        # The reader checks the shapes of images, which may differ from those of training.
        if not is_fitting and (len(getattr(x, "shape", ())) > 2 or not hasattr(self, "n_features_in_")):
            return x
        return validate_data(self, x, reset=is_fitting, allow_nd=True, ensure_min_samples=2 if is_fitting else 1)

    def _train_model(self, images: Any, targets: NDArray[Any], task: TaskName) -> None:
        """Set `model_` and `history_` by training on `images` and `targets` in a temporary run directory."""
        check_consistent_length(images, targets)
        options = self.get_params(deep=False)
        if (random_state := options.pop("random_state")) is not None and options["seed"] is None:
            options["seed"] = int(check_random_state(random_state).randint(MAX_SEED))
        # joblib divides the cores among its processes by setting this variable.
        if options["workers"] is None and (thread_count := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            options["workers"] = int(thread_count) or None
        is_flat = getattr(images, "ndim", 0) == 2 and options["shape"] is None
        if is_flat and (length := images.shape[1]) < _MIN_IMAGE_ROW_LENGTH and not infer_square_shape(length):
            options["shape"] = (1, 1, length)
        with tempfile.TemporaryDirectory(prefix="partrain-") as directory:
            run = train((images, targets), **options, task=task, test=0, run=Path(directory, "run"), quiet=True)
        self.model_, self.history_ = Model(run.checkpoint.best(), options["workers"]), run.history

    def _compute_outputs(self, x: Any) -> NDArray[np.float64]:
        """Return the network's (samples, outputs) for `x`."""
        check_is_fitted(self, "model_")
        images = self._validate_images(x, is_fitting=False)
        # A search keeps many estimators, whose worker processes would otherwise accumulate.
        with self.model_ as model:
            outputs = model.outputs(images, allow_out_of_range=self.allow_out_of_range, maps_axis=self.maps_axis)
        return np.asarray(outputs.reshape(len(outputs), -1), np.float64)

    def _require_targets(self, y: Any) -> None:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")


class ImageClassifier(ClassifierMixin, _ImageEstimator):  # type: ignore[misc]
    """A network that classifies images.

    The parameters are the model and training options of `partrain.train`; None selects an option's default.
    `random_state` draws the `seed` if that is None.
    `X` is an array of images or of their flattened rows, or a sequence of paths, encoded images or Pillow images.
    After `fit`, `classes_` has the sorted labels, `model_` the `partrain.Model`, whose classes are indices into
    `classes_`, and `history_` the metrics of each epoch.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Train on all of `X` and its labels `y`, of shape (samples,)."""
        self._require_targets(y)
        images = self._validate_images(X, is_fitting=True)
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        classes, class_indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has one class, {classes[0]}. Training needs two or more.")
        self._train_model(images, class_indices, "classify")
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the (samples, classes) probabilities for `X`, in the order of `classes_`."""
        outputs = self._compute_outputs(X)
        # scikit-learn's log loss warns of the rounding error of a float32 sum.
        return np.asarray(outputs / outputs.sum(axis=1, keepdims=True))

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable label for each sample of `X`."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[class_indices])


class ImageRegressor(RegressorMixin, _ImageEstimator):  # type: ignore[misc]
    """A network that predicts one or several values per image. See `ImageClassifier` for its parameters and `X`."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Train on all of `X` and its targets `y`, of shape (samples,) or (samples, values)."""
        self._require_targets(y)
        images = self._validate_images(X, is_fitting=True)
        targets = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        self._train_model(images, targets, "regress")
        self._target_shape = targets.shape[1:]
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Return the predicted values for `X`, with one row per sample in the shape of a training target."""
        return self._compute_outputs(X).reshape(-1, *self._target_shape)
