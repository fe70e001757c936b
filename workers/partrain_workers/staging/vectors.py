"""Staged vectors. Every operation rounds as IEEE 754 specifies, so results are identical on every processor."""

import struct
from collections.abc import Sequence

from partrain_workers.dtypes import DType
from partrain_workers.staging.function import get_current_function
from partrain_workers.staging.indices import Bool, Int, format_operand
from partrain_workers.target import LANES

LLVM_TYPES = {
    DType.BOOL: "i1",
    DType.UINT8: "i8",
    DType.UINT16: "i16",
    DType.INT32: "i32",
    DType.INT64: "i64",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}
"""The LLVM type of each dtype."""

type Value = Vector | float


class Vector:
    """The SSA value `name`: `width` lanes of `dtype`. Operators emit instructions; comparisons give bool vectors."""

    __slots__ = ("dtype", "name", "type", "width")

    def __init__(self, name: str, dtype: DType = DType.FLOAT32, width: int = LANES) -> None:
        self.name, self.dtype, self.width, self.type = name, dtype, width, f"<{width} x {LLVM_TYPES[dtype]}>"

    @property
    def is_float(self) -> bool:
        """Whether the dtype is floating-point."""
        return self.dtype.startswith("float")

    def like(self, value: Value) -> Vector:
        """Return a scalar `value` as a constant of this dtype and width. A vector is returned unchanged."""
        return value if isinstance(value, Vector) else constant(value, self.dtype, self.width)

    def emit_result(self, instruction: str, dtype: DType | None = None) -> Vector:
        """Emit `instruction`, whose result has this width, and `dtype` or else this dtype."""
        return Vector(get_current_function().emit(instruction), dtype or self.dtype, self.width)

    def _emit_binary(self, float_opcode: str, integer_opcode: str, other: Value, dtype: DType | None = None) -> Vector:
        return self.emit_result(
            f"{float_opcode if self.is_float else integer_opcode} {self.type} {self.name}, {self.like(other).name}",
            dtype,
        )

    def __add__(self, other: Value) -> Vector:
        return self._emit_binary("fadd", "add", other)

    def __sub__(self, other: Value) -> Vector:
        return self._emit_binary("fsub", "sub", other)

    def __mul__(self, other: Value) -> Vector:
        return self._emit_binary("fmul", "mul", other)

    def __truediv__(self, other: Value) -> Vector:
        return self._emit_binary("fdiv", "", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Vector:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Vector:
        return self.like(other) / self

    def __and__(self, other: Value) -> Vector:
        return self._emit_binary("", "and", other)

    def __or__(self, other: Value) -> Vector:
        return self._emit_binary("", "or", other)

    def __xor__(self, other: Value) -> Vector:
        return self._emit_binary("", "xor", other)

    def __lshift__(self, bits: int) -> Vector:
        return self._emit_binary("", "shl", bits)

    def __rshift__(self, bits: int) -> Vector:
        """Shift right logically by `bits`."""
        return self._emit_binary("", "lshr", bits)

    def __lt__(self, other: Value) -> Vector:
        return self._emit_binary("fcmp olt", "icmp slt", other, DType.BOOL)

    def __gt__(self, other: Value) -> Vector:
        return self.like(other) < self

    def equals(self, other: Value) -> Vector:
        """Return the lane-wise comparison `self == other`, which is false for NaN."""
        return self._emit_binary("fcmp oeq", "icmp eq", other, DType.BOOL)

    def __neg__(self) -> Vector:
        return self.emit_result(f"fneg {self.type} {self.name}")

    def __abs__(self) -> Vector:
        return _emit_intrinsic("fabs", self)

    def to(self, dtype: DType) -> Vector:
        """Convert to `dtype`. Widening treats integers as unsigned; floats convert to integers by truncation."""
        if dtype == self.dtype:
            return self
        is_wider = list(LLVM_TYPES).index(dtype) > list(LLVM_TYPES).index(self.dtype)
        if self.is_float and dtype.startswith("int"):
            conversion = "fptosi"
        elif self.is_float:
            conversion = "fpext" if is_wider else "fptrunc"
        elif dtype.startswith("float"):
            conversion = "sitofp" if self.dtype.startswith("int") else "uitofp"
        else:
            conversion = "zext" if is_wider else "trunc"
        return self.emit_result(f"{conversion} {self.type} {self.name} to <{self.width} x {LLVM_TYPES[dtype]}>", dtype)

    def resize(self, width: int) -> Vector:
        """Truncate to `width` lanes, or pad with zeros."""
        return self if width == self.width else shuffle(self, self.like(0), [min(n, self.width) for n in range(width)])

    def bitcast(self, dtype: DType) -> Vector:
        """Reinterpret the bits as `dtype`, which must have the same size."""
        return self.emit_result(f"bitcast {self.type} {self.name} to <{self.width} x {LLVM_TYPES[dtype]}>", dtype)


def constant(value: float, dtype: DType = DType.FLOAT32, width: int = LANES) -> Vector:
    """Return `value` in all `width` lanes of `dtype`."""
    if dtype == DType.FLOAT32:
        (value,) = struct.unpack("f", struct.pack("f", value))
    text = f"0x{struct.pack('>d', value).hex()}" if dtype.startswith("float") else str(int(value))
    return Vector(f"splat ({LLVM_TYPES[dtype]} {text})", dtype, width)


def splat(scalar: str, dtype: DType, width: int, *, hoist: bool = False) -> Vector:
    """Return the SSA value `scalar` in all `width` lanes of `dtype`, computed outside loops if `hoist`."""
    function, vector = get_current_function(), Vector("", dtype, width).type
    first = (function.emit_pure if hoist else function.emit_free)(
        f"insertelement {vector} poison, {LLVM_TYPES[dtype]} {scalar}, i64 0"
    )
    instruction = f"shufflevector {vector} {first}, {vector} poison, <{width} x i32> zeroinitializer"
    return Vector((function.emit_pure if hoist else function.emit)(instruction), dtype, width)


def broadcast(value: Int) -> Vector:
    """Return the low 32 bits of `value` in every lane of an int32 vector."""
    if isinstance(value, int):
        return constant(value % 2**32, DType.INT32)
    return splat(get_current_function().emit_pure(f"trunc i64 {format_operand(value)} to i32"), DType.INT32, LANES)


def shuffle(a: Vector, b: Vector, lanes: Sequence[int]) -> Vector:
    """Select `lanes` from the concatenation of `a` and `b`."""
    mask_operand = f"<{len(lanes)} x i32> <i32 {', i32 '.join(map(str, lanes))}>"
    return Vector(
        get_current_function().emit(f"shufflevector {a.type} {a.name}, {b.type} {b.name}, {mask_operand}"),
        a.dtype,
        len(lanes),
    )


def _to_vectors(*values: Value) -> list[Vector]:
    template = next((value for value in values if isinstance(value, Vector)), None) or constant(0)
    return [template.like(value) for value in values]


def _emit_intrinsic(name: str, *values: Value) -> Vector:
    vectors = _to_vectors(*values)
    first = vectors[0]
    full_name = f"llvm.{name}.v{first.width}f{first.dtype[-2:]}"
    return first.emit_result(
        get_current_function().format_call(first.type, full_name, *((vector.type, vector.name) for vector in vectors))
    )


def where(mask: Vector | Bool, if_true: Value, if_false: Value) -> Vector:
    """Select `if_true` in the lanes where `mask` is true, else `if_false`. A scalar `mask` applies to all lanes."""
    a, b = _to_vectors(if_true, if_false)
    if isinstance(mask, bool):
        return a if mask else b
    mask_type = mask.type if isinstance(mask, Vector) else "i1"
    return a.emit_result(f"select {mask_type} {mask.name}, {a.type} {a.name}, {b.type} {b.name}")


def maximum(a: Value, b: Value) -> Vector:
    """Return the lane-wise maximum of `a` and `b`, or `b` where either is NaN."""
    a, b = _to_vectors(a, b)
    return where(a > b, a, b)


def minimum(a: Value, b: Value) -> Vector:
    """Return the lane-wise minimum of `a` and `b`, or `b` where either is NaN."""
    a, b = _to_vectors(a, b)
    return where(a < b, a, b)


def fma(a: Value, b: Value, c: Value) -> Vector:
    """Return a·b + c, rounded once."""
    return _emit_intrinsic("fma", a, b, c)


def sqrt(x: Vector) -> Vector:
    """Return the correctly rounded square root of `x`."""
    return _emit_intrinsic("sqrt", x)
