"""The top of the reduction tree, across MPI ranks. The order of additions is independent of the rank count."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from partrain_workers.ranks import Ranks

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

SINGLE_ROUND_BYTES = 16_384
"""Up to this total from all ranks, one round of full partial sums is faster than two rounds of slices."""


def get_rank_range(count: int, rank: int, rank_count: int, leaf_size: int = 1) -> range:
    """Return the part of `range(count)` that belongs to `rank` of `rank_count`. Sizes round up for rank 0.

    A part consists of whole leaves of `leaf_size` indices, but for the last leaf, which ends at `count`.
    """
    leaf_count = -(-count // leaf_size)
    return range(*(min(count, leaf_size * -(-leaf_count * index // rank_count)) for index in (rank, rank + 1)))


def find_subtrees(groups: range, leaf_size: int = 1) -> list[range]:
    """Return the fewest nodes of the binary tree over group indices that cover `groups` with whole leaves."""
    nodes, start, stop = [], groups.start, groups.stop + -groups.stop % leaf_size
    while start < groups.stop:
        size = 1 << (stop - start).bit_length() - 1
        nodes.append(range(start, start + min(size, start & -start or size)))
        start = nodes[-1].stop
    return nodes


def _iterate_additions(nodes: Sequence[range], rows: range, size: int) -> Iterator[tuple[int, int]]:
    """Yield (destination, source) rows whose additions leave the tree node of `size` groups in `rows[0]`."""
    if len(rows) > 1:
        left = sum(nodes[row].start % size < size // 2 for row in rows)
        yield from _iterate_additions(nodes, rows[:left], size // 2)
        if left < len(rows):
            yield from _iterate_additions(nodes, rows[left:], size // 2)
            yield rows[0], rows[left]


class ReductionPlan:
    """The reusable buffers and additions with which `rank` reduces `size` values of `dtype`.

    `nodes` lists the subtrees of each rank. Each rank sums one slice of all nodes, then sends that slice of the total
    to every rank. For small sums, each rank sums all values and the second round is skipped.
    """

    def __init__(self, nodes: Sequence[Sequence[range]], rank: int, size: int, dtype: np.dtype[Any]) -> None:
        rank_count, own_node_count, all_nodes = len(nodes), len(nodes[rank]), list(itertools.chain(*nodes))
        self.round_count = 1 if len(all_nodes) * size * dtype.itemsize <= SINGLE_ROUND_BYTES else 2
        slice_size = size if self.round_count == 1 else -(-size // rank_count)
        self.rows = np.zeros((own_node_count, size if self.round_count == 1 else rank_count * slice_size), dtype)
        """The send buffer: one row for each of this rank's subtrees."""
        self.received, self.total = np.empty((len(all_nodes), slice_size), dtype), np.empty(self.rows.shape[1], dtype)
        self.receive_spec = self.received, [len(rank_nodes) * slice_size for rank_nodes in nodes]
        self.additions = list(
            _iterate_additions(all_nodes, range(len(all_nodes)), 1 << all_nodes[-1].stop.bit_length())
        )
        self.bytes_sent = (own_node_count + self.round_count - 1) * slice_size * dtype.itemsize * (rank_count - 1)

    def allreduce(self, communicator: Intracomm) -> NDArray[Any]:
        """Reduce `rows` of all ranks in `communicator`. Return the total, padded to a multiple of the slice size."""
        if self.round_count == 1:
            communicator.Allgatherv(self.rows, self.receive_spec)
            return self._sum_received()
        slices = self.rows.reshape(len(self.rows), communicator.size, self.received.shape[1]).swapaxes(0, 1)
        communicator.Alltoallv((np.ascontiguousarray(slices), [slices[0].size] * communicator.size), self.receive_spec)
        communicator.Allgather(self._sum_received(), self.total)
        return self.total

    def _sum_received(self) -> NDArray[Any]:
        rows = self.received
        with np.errstate(all="ignore"):
            for left, right in self.additions:
                total = np.add(rows[left], rows[right], out=rows[left])
                # Flush denormals as native code does. The last sum is exempt: native code reads them as 0.
                if (left, right) != self.additions[-1]:
                    total *= np.abs(total) >= np.finfo(total.dtype).tiny
        first: NDArray[Any] = rows[0]
        return first


class Exchanger:
    """Reduces the partial sums of a batch of `group_count` groups across `ranks`, and counts time and bytes.

    Each rank has whole leaves of `leaf_size` groups.
    """

    def __init__(self, ranks: Ranks, group_count: int, leaf_size: int = 1) -> None:
        self.ranks = ranks
        self.nodes = [
            find_subtrees(get_rank_range(group_count, rank, ranks.size, leaf_size), leaf_size)
            for rank in range(ranks.size)
        ]
        self.seconds, self.bytes_sent = 0.0, 0
        self._plans: dict[tuple[int, np.dtype[Any], int], ReductionPlan] = {}

    def get_plan(self, size: int, dtype: np.dtype[Any], active_group_count: int) -> ReductionPlan:
        """Return the plan for `size` values of `dtype` when the first `active_group_count` groups have samples."""
        if (key := (size, dtype, active_group_count)) not in self._plans:
            active_nodes = [[node for node in nodes if node.start < active_group_count] for nodes in self.nodes]
            self._plans[key] = ReductionPlan(active_nodes, self.ranks.rank, size, dtype)
        return self._plans[key]

    def allreduce(self, array_pairs: Sequence[tuple[NDArray[Any], NDArray[Any]]], active_group_count: int) -> None:
        """Reduce each (partials, total) of `array_pairs`. `partials` has one row for each subtree of this rank.

        Only the first `active_group_count` groups are summed: the last batch of an epoch may have fewer.
        """
        assert self.ranks.communicator is not None
        start_time = time.perf_counter()
        ends = list(itertools.accumulate(total.size for _, total in array_pairs))
        plan = self.get_plan(ends[-1], array_pairs[0][1].dtype, active_group_count)
        own_partials = [partials.reshape(-1, total.size)[: len(plan.rows)] for partials, total in array_pairs]
        np.concatenate(own_partials, axis=1, out=plan.rows[:, : ends[-1]])
        totals = plan.allreduce(self.ranks.communicator)
        for (_, total), end in zip(array_pairs, ends, strict=True):
            total[:] = totals[end - total.size : end]
        self.bytes_sent += plan.bytes_sent
        self.seconds += time.perf_counter() - start_time
