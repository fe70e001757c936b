"""Trains convolutional networks on CPU cores.

run = partrain.train("digits.csv", model="lenet", epochs=3)
labels = partrain.load(run.path).predict(images)
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from partrain.api import cross_validate, resume, train
    from partrain.errors import InputError, RunError
    from partrain.training.model import Model, load
    from partrain.training.out_of_fold import CrossValidation
    from partrain.training.run import Run

    __version__: str

__all__ = ["CrossValidation", "InputError", "Model", "Run", "RunError", "cross_validate", "load", "resume", "train"]

# Imported on first use, so that a command loads only what it needs.
_MODULES_BY_NAME = {
    "train": "api",
    "resume": "api",
    "cross_validate": "api",
    "CrossValidation": "training.out_of_fold",
    "load": "training.model",
    "Model": "training.model",
    "Run": "training.run",
    "InputError": "errors",
    "RunError": "errors",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("partrain")
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'partrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"partrain.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
