"""Operations across the lanes of vectors."""

from collections.abc import Sequence

from partrain_workers.dtypes import DType
from partrain_workers.staging.vectors import Vector, shuffle
from partrain_workers.target import LANES


def _build_interleave_masks(unit: int, span: int) -> tuple[list[int], list[int]]:
    """Return the two shuffle masks that interleave two vectors in runs of `unit` lanes, within each `span` lanes."""

    def build_mask(offset: int) -> list[int]:
        starts = [
            block + offset + position for block in range(0, LANES, span) for position in range(0, span // 2, unit)
        ]
        return [start + source + lane for start in starts for source in (0, LANES) for lane in range(unit)]

    return build_mask(0), build_mask(span // 2)


# Each of these shuffles is one instruction on AVX-512, AVX2 and NEON.
_SHUFFLE_ROUNDS = [
    _build_interleave_masks(1, 4),
    _build_interleave_masks(2, 4),
    _build_interleave_masks(4, 8),
    _build_interleave_masks(8, 16),
]


def transpose(vectors: Sequence[Vector]) -> list[Vector]:
    """Transpose `LANES` vectors: lane j of `vectors[i]` becomes lane i of result j."""
    # Each block holds the partial transpose of some vectors. A round merges adjacent blocks.
    blocks = [[vector] for vector in vectors]
    for depth, masks in enumerate(_SHUFFLE_ROUNDS):
        pairs = [list(zip(a, b, strict=True)) for a, b in zip(blocks[::2], blocks[1::2], strict=True)]
        if depth < 2:
            blocks = [[shuffle(a, b, mask) for a, b in pair for mask in masks] for pair in pairs]
        else:
            blocks = [[shuffle(a, b, mask) for mask in masks for a, b in pair] for pair in pairs]
    return blocks[0]


def sum_lanes(vectors: Sequence[Vector]) -> Vector:
    """Reduce `LANES` vectors to one, whose lane i is the sum of the lanes of `vectors[i]`."""
    for first, second in _SHUFFLE_ROUNDS:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(a, b, first) + shuffle(a, b, second) for a, b in pairs]
    return vectors[0]


def sum_and_broadcast(vector: Vector) -> Vector:
    """Return the sum of the lanes of `vector` in every lane."""
    for distance in 8, 4, 2, 1:
        vector += shuffle(vector, vector, [lane ^ distance for lane in range(LANES)])
    return vector


def get_lane_indices() -> Vector:
    """Return the int32 vector 0, 1, ..., 15."""
    return Vector(f"<{', '.join(f'i32 {lane}' for lane in range(LANES))}>", DType.INT32)
