"""The ONNX tensors that depend on the image, and the operations that compute them."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(eq=False)
class Value:
    """An ONNX tensor that holds one activation. Transposes and reshapes change only `layout` and `shape`."""

    layout: str
    """One letter per axis: N, C, H, W; F for C, H and W flattened; B for N and C flattened; 1 for an inserted axis."""
    shape: tuple[int, ...]
    layer_name: str | None = None
    """None until a consumer needs the value of `operation`, which may be only a part of a layer."""
    operation: Operation | None = None


@dataclass(frozen=True, eq=False)
class Operation:
    """An ONNX node whose inputs are resolved to a Value, a constant array, or None for an omitted one."""

    operator: str
    name: str
    operands: tuple[Any, ...]
    attributes: dict[str, Any]
    output_count: int

    def get_argument(self, index: int, attribute_name: str, default: Any = None) -> Any:
        """Return the constant input `index` as Python numbers. Early opsets have it as the attribute of that name."""
        constant = self.get_constant(index)
        return self.attributes.get(attribute_name, default) if constant is None else constant.tolist()

    def get_constant(self, index: int) -> NDArray[Any] | None:
        """Return input `index`, or None if it is omitted. Raises ValueError if it depends on the image."""
        operand = self.operands[index] if index < len(self.operands) else None
        if isinstance(operand, Value):
            raise ValueError(f"input {index} depends on the image, but must be constant")
        return operand
