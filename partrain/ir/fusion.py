"""What decides whether an op shares a loop with the op before it, or reads that op's stored output."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from partrain.shapes import Size


class Access(Enum):
    """How an op reads one of its inputs."""

    ONCE = auto()
    """Each value once, in the order in which it is produced."""
    UNORDERED = auto()
    """Each value once, in the op's own order."""
    REDUCTION = auto()
    """As UNORDERED, and later consumers compute the values again: that is cheaper than storing them."""
    REPEATED = auto()
    """Each value several times."""
    STORED = auto()
    """From memory."""
    PACKED = auto()
    """From memory, with no padding between channels."""


@dataclass(frozen=True)
class Fusion:
    """The state of the loop that computes a value. The default is that of a stored value."""

    depth: int = 0
    """The number of ops that are fused into the loop."""
    is_stored: bool = True
    is_cheap: bool = True
    """Whether computing a value again costs less than storing it."""
    is_streamed: bool = False
    """Whether a convolution produces the values block by block, so that they can be read only once and in order."""
    tile_size: Size | None = None
    """The size of those blocks, if it is fixed."""
    window: Size = (1, 1)
    """The number of the producer's positions that fused pools reduce to one."""

    def extend(self, *, is_cheap: bool = False) -> Fusion:
        """Return the state after one more op, which `is_cheap` or not."""
        return replace(self, depth=self.depth + 1, is_stored=False, is_cheap=is_cheap and self.is_cheap)

    @staticmethod
    def stream(tile_size: Size | None = None) -> Fusion:
        """Return the state after a convolution with blocks of `tile_size`."""
        return Fusion(is_stored=False, is_cheap=False, is_streamed=True, tile_size=tile_size)
