"""Makes a shared library loadable under a second soname, in a running Linux process.

mpi4py's wheel links against libmpi.so.12, but Debian and Ubuntu ship MPICH as libmpich.so.12. MPI4PY_LIBMPI and
MPI4PY_MPIABI only select which of mpi4py's extension modules is imported, not what that module links against. A
symbolic link would have to be in a system directory, or on LD_LIBRARY_PATH before the process starts. The dynamic
linker does accept an already loaded library with the right soname, so this module builds and loads one.
"""

import ctypes
import os
import struct
import sys
from pathlib import Path

from partrain_workers import system

_ET_DYN, _EV_CURRENT, _PF_READ_WRITE = 3, 1, 6
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_SONAME = 0, 1, 5, 6, 14
_FILE_HEADER = struct.Struct("16s2HI3QI6H")
_PROGRAM_HEADER = struct.Struct("2I6Q")
_DYNAMIC_ENTRY = struct.Struct("2Q")


def load_library_alias(alias: str, library: str) -> None:
    """Load an empty ELF64 library with the soname `alias` that depends on `library`. Raises OSError on failure."""
    # The file is its header, three program headers, five dynamic entries and the string table.
    dynamic_offset = _FILE_HEADER.size + 3 * _PROGRAM_HEADER.size
    strings_offset = dynamic_offset + 5 * _DYNAMIC_ENTRY.size
    strings = f"\0{alias}\0{library}\0".encode()
    dynamic_entries = [
        (_DT_SONAME, 1),
        (_DT_NEEDED, len(alias) + 2),
        (_DT_STRTAB, strings_offset),
        (_DT_SYMTAB, strings_offset),
        (_DT_NULL, 0),
    ]
    segments = [
        (_PT_LOAD, 0, strings_offset + len(strings), 2**16),
        (_PT_DYNAMIC, dynamic_offset, strings_offset - dynamic_offset, 8),
        (_PT_GNU_STACK, 0, 0, 16),
    ]
    with Path(sys.executable).open("rb") as interpreter:
        identification, machine = struct.unpack("16s2xH", interpreter.read(20))
    image = _FILE_HEADER.pack(
        *(identification, _ET_DYN, machine, _EV_CURRENT),
        *(0, _FILE_HEADER.size, 0, 0),  # Entry point, program header offset, section header offset, flags.
        *(_FILE_HEADER.size, _PROGRAM_HEADER.size, len(segments), 0, 0, 0),
    )
    for segment_type, offset, size, alignment in segments:
        image += _PROGRAM_HEADER.pack(segment_type, _PF_READ_WRITE, offset, offset, offset, size, size, alignment)
    image += b"".join(_DYNAMIC_ENTRY.pack(*entry) for entry in dynamic_entries) + strings
    # The descriptor stays open: the dynamic linker identifies the library by this path.
    descriptor = system.create_memory_file(0)
    os.write(descriptor, image)
    ctypes.CDLL(f"/proc/self/fd/{descriptor}", os.RTLD_GLOBAL)
