"""The processes of an MPI job, usually one for each host, and their collective operations."""

import functools
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from partrain_workers import launcher

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


@dataclass(frozen=True)
class Ranks:
    """This process's `rank` among `size`. `Ranks()` is a single process, and does not load MPI.

    Every rank must call each collective, in the same order.
    """

    rank: int = 0
    size: int = 1
    communicator: Intracomm | None = None
    error_communicator: Intracomm | None = None
    """Used by `all_arrive`, whose barrier must not match a collective that other ranks are blocked in."""

    @staticmethod
    @functools.cache
    def world() -> Ranks:
        """Initialize MPI and bind this rank to its cores. Raises ImportError or RuntimeError if MPI is missing."""
        if launcher.is_in_interactive_step():
            # MPI_Init would wait for the step's other tasks, which do not run this program.
            return Ranks()
        launcher.load_mpi()
        from mpi4py.MPI import COMM_TYPE_SHARED
        from mpi4py.MPI import COMM_WORLD as world

        if sys.platform == "linux":
            host = world.Split_type(COMM_TYPE_SHARED)
            launcher.bind_rank_to_cores(host.allgather(launcher.get_allowed_cores()), host.rank)
        return Ranks(world.rank, world.size, world.Dup(), world.Dup()) if world.size > 1 else Ranks()

    def broadcast[T](self, value: T) -> T:
        """Return the `value` of rank 0."""
        return self.communicator.bcast(value) if self.communicator else value

    def gather[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        return self.communicator.allgather(value) if self.communicator else [value]

    def all_arrive(self, seconds: float) -> bool:
        """Return whether every rank calls this within `seconds`. After False, only `abort` may be called."""
        if not self.error_communicator:
            return True
        barrier, deadline = self.error_communicator.Ibarrier(), time.monotonic() + seconds
        while not barrier.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True

    def abort(self, status: int) -> NoReturn:
        """Terminate all ranks with exit `status`, including those that are blocked in a collective."""
        if self.communicator:
            # On abort, a launcher discards the output that it has not forwarded yet.
            time.sleep(0.05)
            self.communicator.Abort(status)
        raise SystemExit(status)
