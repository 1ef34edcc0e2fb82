"""Maps a whole file copy-on-write, without reserving memory for copies that are seldom made."""

import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mllama_gguf.errors import warn_once
from mllama_gguf.quant import library

Mapped = mmap.mmap | ctypes.Array[ctypes.c_uint8]  # The map closes when the last tensor on it is freed.


class MappedFile:
    """The file behind a map, under whatever name it has since been given."""

    def __init__(self, file: BinaryIO, data: Mapped) -> None:
        start = ctypes.addressof(ctypes.c_uint8.from_buffer(data))
        self.path, self.addresses = file.name, range(start, start + len(data))
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._as_mapped = self._stamp()

    def has_changed(self) -> bool:
        """Whether it was written in place, as by `cp`. To rename or delete it changes nothing."""
        return self._stamp() != self._as_mapped

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


_mapped = set[MappedFile]()


def mapped_files() -> list[MappedFile]:
    """Those of all the maps that are open."""
    return list(_mapped)


def map_file(file: BinaryIO) -> Mapped:
    data = _map(file)
    _mapped.add(mapped := MappedFile(file, data))
    weakref.finalize(data, _mapped.discard, mapped).atexit = False
    return data


if sys.platform == "win32":
    import _winapi
    import msvcrt

    _SHARE_ALL = 7  # Reading, writing, and deleting, which covers renaming.

    def open_to_map(path: Path) -> BinaryIO:
        """Unlike `open`, this lets the file be renamed while it is mapped, so a model can be saved over it."""
        # Python 3.11 has CreateFile only for the ANSI code page.
        create = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
        create.restype = ctypes.c_ssize_t
        access = ctypes.c_uint32(_winapi.GENERIC_READ)
        if (handle := create(os.fspath(path), access, _SHARE_ALL, None, _winapi.OPEN_EXISTING, 0, None)) == -1:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code).rstrip("."), os.fspath(path), code)
        return open(path, "rb", opener=lambda *_: msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT))

    def _map(file: BinaryIO) -> Mapped:
        """torch has no read-only tensors, so the library turns a write to a read-only view into a private copy."""
        for access in mmap.ACCESS_READ, mmap.ACCESS_COPY:  # Wine 8 can do that only to the second kind.
            data = mmap.mmap(file.fileno(), 0, access=access)
            if (view := library.View(np.frombuffer(data, np.uint8).ctypes.data, len(data))).watch():
                writable = (ctypes.c_uint8 * view.size).from_address(view.start)
                weakref.finalize(writable, _unmap, view, data).atexit = False  # Threads may still be reading then.
                return writable
        warn_once("The model's file cannot be mapped read-only, so all of it counts against the commit limit.")
        return data

    def _unmap(view: library.View, data: mmap.mmap) -> None:
        view.unwatch()
        data.close()

else:
    _MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.

    def open_to_map(path: Path) -> BinaryIO:
        return path.open("rb")

    def _map(file: BinaryIO) -> Mapped:
        if sys.platform != "linux":
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        # Linux otherwise refuses to map a file larger than its memory.
        data = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        # In small pages each matrix flushes the TLB, which slows all the work between matrices.
        # Pages that the page cache already holds keep their size.
        with contextlib.suppress(OSError):
            data.madvise(mmap.MADV_HUGEPAGE)
        return data
