"""The ops. Each module defines a family: shapes, parameters, gradients, kernels and ONNX export."""

import functools
import importlib
import pkgutil


@functools.cache
def import_all_ops() -> None:
    """Import every module here. Defining an op registers its keyword, so a new module needs no other change."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
