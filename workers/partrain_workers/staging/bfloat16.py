"""Products of bfloat16 values with float32 sums. A lane of a float32 vector holds the bits of a pair of them."""

from partrain_workers.dtypes import DType
from partrain_workers.staging.function import get_current_function
from partrain_workers.staging.vectors import Vector, fma

_HIGH_HALF = -(2**16)


def pack_pair(low: Vector, high: Vector) -> Vector:
    """Round the float32 vectors `low` and `high` to bfloat16, with ties to even, and return each lane's pair."""

    def round_bits(value: Vector) -> Vector:
        bits = value.bitcast(DType.INT32)
        return bits + 0x7FFF + (bits >> 16 & 1)

    return (round_bits(low) >> 16 | round_bits(high) & _HIGH_HALF).bitcast(DType.FLOAT32)


def add_pair_products(a: Vector, b: Vector, total: Vector) -> Vector:
    """Return `total` plus the products of the pairs `a` and `b`: first that of the high halves, then the other.

    That is the definition of the instruction VDPBF16PS, which other processors emulate.
    """
    function = get_current_function()
    if function.target.has_bfloat16:
        pairs_type = f"<{2 * a.width} x bfloat>"
        operands = [(pairs_type, function.emit_free(f"bitcast {x.type} {x.name} to {pairs_type}")) for x in (a, b)]
        intrinsic = f"llvm.x86.avx512bf16.dpbf16ps.{32 * a.width}"
        return total.emit_result(function.format_call(total.type, intrinsic, (total.type, total.name), *operands))
    bits = a.bitcast(DType.INT32), b.bitcast(DType.INT32)
    for first, second in ([x & _HIGH_HALF for x in bits], [x << 16 for x in bits]):
        total = fma(first.bitcast(DType.FLOAT32), second.bitcast(DType.FLOAT32), total)
    return total
