"""A text stream for progress output, whose write errors must not stop training."""

import errno
import io
import os
from typing import TextIO, override


class ProgressStream(io.TextIOBase):
    """Wraps `stream`: flushes every write, escapes unencodable characters, and discards text on OSError."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.is_terminal = stream.isatty()

    @property
    @override
    def encoding(self) -> str:  # type: ignore[override]
        return self.stream.encoding or "utf-8"

    @override
    def isatty(self) -> bool:
        return self.is_terminal

    @override
    def write(self, text: str) -> int:
        try:
            self.stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self.stream.flush()
        except OSError as error:
            # With the reader closed, Python's flush at exit would fail too, and set the exit status to 120.
            if error.errno in (errno.EPIPE, errno.EIO):
                with open(os.devnull, "wb") as null_device:  # noqa: PTH123
                    os.dup2(null_device.fileno(), self.stream.fileno())
        return len(text)
