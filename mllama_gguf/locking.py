"""A lock on an open file, by which other processes can tell that its holder is alive."""

import sys
from typing import BinaryIO

_LOCKED_BYTE = 1 << 40  # Past the end of any file, since Windows keeps others from reading what is locked.


def try_lock(file: BinaryIO) -> bool:
    """Take the lock, unless another has it. The system frees it when the file closes or its process ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(_LOCKED_BYTE)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
