"""Operating system services for Linux and macOS: resource limits, signals, descriptors and memory mappings."""

import contextlib
import ctypes
import mmap
import os
import resource
import signal
import sys
import tempfile
import weakref
from collections.abc import Iterator

from partrain_workers import cgroups

HUGE_PAGE_BYTES = 2**21
_MAP_FIXED, _MADV_COLLAPSE, _PROT_NONE, _MFD_CLOEXEC, _PR_SET_PDEATHSIG = 0x10, 25, 0, 1, 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = _libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _check_result(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def open_standard_descriptors() -> None:
    """Open the null device as each of stdin, stdout and stderr that is closed.

    Otherwise a socket or shared memory could get that descriptor, and receive what a library prints.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def reserve_disk_space(descriptor: int, size: int) -> None:
    """Allocate `size` bytes for the file `descriptor`. On a full disk, a sparse mapping would raise SIGBUS later."""
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, 0, size)


def create_memory_file(size: int) -> int:
    """Return the descriptor of an anonymous file of `size` bytes. On Linux it is in memory, but not in /dev/shm."""
    open_standard_descriptors()
    if sys.platform == "linux":
        # Some builds of Python lack os.memfd_create.
        descriptor = _check_result(_libc.memfd_create(b"partrain", _MFD_CLOEXEC))
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _get_bytes_below_limit(limit_id: int, usage_field: str) -> int:
    """Return the soft resource limit `limit_id`, less the field `usage_field` of psutil's memory_info."""
    limit, _ = resource.getrlimit(limit_id)
    if sys.platform != "linux" or limit == resource.RLIM_INFINITY:
        return sys.maxsize
    import psutil

    return max(0, limit - int(getattr(psutil.Process().memory_info(), usage_field)))


def get_free_address_space() -> int:
    """Return the bytes that this process can still map under `ulimit -v`."""
    return _get_bytes_below_limit(resource.RLIMIT_AS, "vms")


def get_free_memory() -> int:
    """Return the bytes that this process can still allocate on this host, in its cgroups and under its ulimits."""
    import psutil  # Imported lazily, so that workers start without it.

    ulimits = get_free_address_space(), _get_bytes_below_limit(resource.RLIMIT_DATA, "data")
    return max(0, min(int(psutil.virtual_memory().available), *ulimits, *cgroups.iterate_free_memory()))


class InsufficientMemoryError(MemoryError):
    """An allocation of `needed` bytes was refused, because only `free` bytes are available."""

    def __init__(self, needed: int, free: int) -> None:
        super().__init__(needed, free)
        self.needed, self.free = needed, free

    def __str__(self) -> str:
        return f"{self.needed:,} bytes of memory are required, but {self.free:,} are free."


def require_memory(byte_count: int) -> None:
    """Raise InsufficientMemoryError unless `byte_count` bytes are free."""
    if byte_count > (free_bytes := get_free_memory()):
        raise InsufficientMemoryError(byte_count, free_bytes)


def count_cores() -> int:
    """Return the cores that this process may use. A CPU quota rounds down: a throttled worker stalls the others."""
    return max(1, int(min([os.process_cpu_count() or 1, *cgroups.iterate_cpu_quotas()])))


@contextlib.contextmanager
def block_signals() -> Iterator[None]:
    """Block the termination signals. Children inherit the mask, so only the master handles a signal to the group."""
    # Blocking runs pending handlers, which may raise, so the mask to restore is read first.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1))
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def die_with_parent() -> None:
    """On Linux, have this process killed when its parent thread exits, even while this process is stopped."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Mapping:
    """A shared mapping of the file `descriptor` at `address`, which is aligned to a huge page."""

    def __init__(self, descriptor: int) -> None:
        self.size = os.fstat(descriptor).st_size
        # An inaccessible reservation counts against neither `ulimit -d` nor the kernel's overcommit limit.
        reserved_size = self.size + HUGE_PAGE_BYTES
        start = _check_result(_libc.mmap(None, reserved_size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0))
        # A daemon thread may still be running native code when the interpreter exits.
        weakref.finalize(self, _libc.munmap, start, reserved_size).atexit = False
        self.address = start + -start % HUGE_PAGE_BYTES
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        _check_result(_libc.mmap(self.address, self.size, protection, flags, descriptor, 0))

    def use_huge_pages(self) -> None:
        """Ask Linux for huge pages, ignoring a refusal. Kernels access far more small pages than the TLB holds."""
        if sys.platform == "linux":
            size = self.size // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
            # MADV_COLLAPSE skips a range that has no resident page.
            for offset in range(0, size, HUGE_PAGE_BYTES):
                ctypes.string_at(self.address + offset, 1)
            _libc.madvise(self.address, size, _MADV_COLLAPSE)

    def protect_page(self, offset: int) -> None:
        """Make every access to the page at byte `offset` fault."""
        _check_result(_libc.mprotect(self.address + offset, mmap.PAGESIZE, _PROT_NONE))
