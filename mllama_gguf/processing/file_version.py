"""Tells whether what was parsed from a file still holds."""

import io
import os
import time
from typing import BinaryIO, NamedTuple

_SECOND = 10**9


class FileVersion(NamedTuple):
    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    def is_settled(self) -> bool:
        """Whether another write would give another version. A disk's clock ticks every 16 ms, or on FAT every 2 s."""
        tick = _SECOND // 50 if self.modified_ns % _SECOND else 2 * _SECOND
        return abs(time.time_ns() - self.modified_ns) > tick


def file_version(file: BinaryIO) -> FileVersion | None:
    """None for data in memory."""
    if isinstance(file, io.BytesIO):
        return None
    status = os.fstat(file.fileno())
    return FileVersion(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
