"""The sum across ranks has the order of additions of a single process, for any rank count."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partrain_workers.exchange import Exchanger, find_subtrees, get_rank_range
from partrain_workers.ranks import Ranks


def flush_denormals(values):
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, np.copysign(0, values), values)


def sum_pairwise(leaves):
    """Sum adjacent pairs of `leaves`, then adjacent pairs of those sums, and so on."""
    while len(leaves) > 1:
        leaves = [
            flush_denormals(leaves[n] + leaves[n + 1]) if n + 1 < len(leaves) else leaves[n]
            for n in range(0, len(leaves), 2)
        ]
    return leaves[0]


class ThreadCommunicator:
    """MPI collectives among threads, which allows more ranks than a test could start as processes."""

    def __init__(self, rank, mailboxes, barrier):
        self.rank, self.size, self.mailboxes, self.barrier, self.bytes_sent = (
            rank,
            len(mailboxes),
            mailboxes,
            barrier,
            0,
        )

    def _exchange(self, pieces, receive_buffer):
        self.mailboxes[self.rank] = pieces
        self.bytes_sent += sum(piece.nbytes for piece in pieces) - pieces[self.rank].nbytes
        self.barrier.wait(10)
        receive_buffer.reshape(-1)[:] = np.concatenate([rank_pieces[self.rank] for rank_pieces in self.mailboxes])
        self.barrier.wait(10)

    def Allgather(self, values, receive_buffer):
        self._exchange([values.ravel()] * self.size, receive_buffer)

    def Allgatherv(self, values, receive_buffer):
        self.Allgather(values, receive_buffer[0])

    def Alltoallv(self, send_buffer, receive_buffer):
        self._exchange(np.split(send_buffer[0].ravel(), np.cumsum(send_buffer[1])[:-1]), receive_buffer[0])


def run_exchange(leaves, rank_count, group_count):
    """Return each rank's total and bytes sent. Fewer `leaves` than `group_count` make a partial batch."""
    mailboxes, barrier, size = [None] * rank_count, threading.Barrier(rank_count), leaves.shape[1]

    def run_rank(rank_index):
        communicator, nodes = (
            ThreadCommunicator(rank_index, mailboxes, barrier),
            find_subtrees(get_rank_range(group_count, rank_index, rank_count)),
        )
        partials, total = np.full((max(1, len(nodes)), size), np.nan, leaves.dtype), np.empty(size, leaves.dtype)
        for row, node in enumerate(node for node in nodes if node.start < len(leaves)):
            partials[row] = sum_pairwise(leaves[node.start : node.stop])
        exchanger = Exchanger(Ranks(rank_index, rank_count, communicator), group_count)
        exchanger.allreduce(
            [(partials[:, part].ravel(), total[part]) for part in (slice(2), slice(2, None))], len(leaves)
        )
        assert exchanger.bytes_sent == communicator.bytes_sent
        return total, communicator.bytes_sent

    with ThreadPoolExecutor(rank_count) as pool:
        return list(pool.map(run_rank, range(rank_count)))


@given(st.integers(1, 300), st.integers(1, 70))
def test_subtrees_of_all_ranks_are_tree_nodes_that_cover_the_groups(group_count, rank_count):
    nodes = [
        node for rank in range(rank_count) for node in find_subtrees(get_rank_range(group_count, rank, rank_count))
    ]
    assert [group for node in nodes for group in node] == list(range(group_count))
    assert all(len(node).bit_count() == 1 and node.start % len(node) == 0 for node in nodes)
    assert get_rank_range(group_count, 0, rank_count)


@settings(max_examples=80)
@given(
    rank_count=st.integers(2, 9),
    group_count=st.integers(1, 40),
    missing_count=st.integers(0, 40),
    size=st.sampled_from([3, 48, 5003]),
    values=st.sampled_from([("float32", 1), ("float64", 1), ("float32", 2e-38)]),
)
def test_every_rank_gets_the_single_process_sum_bit_for_bit(rank_count, group_count, missing_count, size, values):
    """The smallest values cancel into denormals."""
    dtype, scale = values
    leaves = flush_denormals(
        np.random.default_rng(group_count)
        .normal(0, scale, (group_count - missing_count % group_count, size))
        .astype(dtype)
    )
    for total, _ in run_exchange(leaves, rank_count, group_count):
        assert flush_denormals(total).tobytes() == sum_pairwise(leaves).tobytes()


@pytest.mark.parametrize("size", [256, 2**14])
@pytest.mark.parametrize("rank_count", [2, 16, 64])
def test_bytes_sent_are_bounded_for_any_rank_count(rank_count, size):
    leaves = np.ones((2 * rank_count, size), np.float32)
    assert all(
        bytes_sent <= max(2 * 4 * size, 2**14) for _, bytes_sent in run_exchange(leaves, rank_count, len(leaves))
    )
