"""The element types of buffers and vectors."""

from enum import StrEnum


class DType(StrEnum):
    """An element type. Each value is NumPy's name for it. Integer and float types are in order of size."""

    BOOL = "bool"
    UINT8 = "uint8"
    UINT16 = "uint16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
