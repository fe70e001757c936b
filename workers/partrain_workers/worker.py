"""The main module of a worker process. It maps the blocks, links the code, and runs until its socket closes.

python -m partrain_workers.worker MASTER_PID SOCKET_DESCRIPTOR DIES_WITH_PARENT
"""

import ctypes
import mmap
import os
import pickle
import socket
import sys

from partrain_workers import system
from partrain_workers.protocol import DriverFunction, WorkerConfig, WorkerField

_MAX_DESCRIPTORS = 253
"""Linux's limit for one message."""


def run_worker(master_pid: int, socket_descriptor: int, dies_with_parent: bool) -> None:
    """Run work items for `master_pid`, which sends the worker index and the blocks through `socket_descriptor`.

    If `dies_with_parent`, the process is killed when the thread that started it exits, even during a work item.
    """
    if dies_with_parent:
        system.die_with_parent()
    system.open_standard_descriptors()
    connection = socket.socket(fileno=socket_descriptor)
    connection.setblocking(True)
    message, descriptors, *_ = socket.recv_fds(connection, 8, _MAX_DESCRIPTORS)
    if os.getppid() != master_pid or not message:
        return
    worker_index = int.from_bytes(message)
    config: WorkerConfig = pickle.loads(mmap.mmap(descriptors[0], 0))
    mappings = [system.Mapping(descriptor) for descriptor in descriptors[1:]]
    run_driver = DriverFunction(config, config.worker_symbol, worker_index, [mapping.address for mapping in mappings])
    _, worker_fields_offset, *_ = config.driver_offsets
    ready_offset = worker_fields_offset + 8 * (worker_index * config.worker_field_count + WorkerField.READY)
    ctypes.c_int64.from_address(mappings[0].address + ready_offset).value = 1
    run_driver()
    while connection.recv(4096):
        run_driver()


if __name__ == "__main__":
    run_worker(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "1")
