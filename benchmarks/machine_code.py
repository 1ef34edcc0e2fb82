"""Compiles the Triton kernels for GPUs that are not here, and reads their machine code. The interpreter must be off."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from mllama_gguf.quant.gpu import runtime, trial

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([A-Z0-9_.]+)([^;]*);")


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    def compiled(self, capability: int) -> Any:
        """Triton binds and specializes the arguments just as for a real launch."""
        driver = SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        with mock.patch.object(triton.runtime.driver, "_active", driver):
            return self.kernel.warmup(grid=self.grid, **self.arguments)


@contextmanager
def held_launches() -> Iterator[list[Launch]]:
    """The operators' launches are listed and not run, and give zeros."""
    launches = []

    def hold(launch: runtime.Launch, *tensors: Any) -> None:
        arguments = dict(zip(launch.kernel.arg_names, (*tensors, *launch.numbers), strict=True))
        launches.append(Launch(launch.kernel, launch.grid, arguments | launch.options))
        if "out" in (given := launches[-1].arguments):
            ctypes.memset(
                given["out"].data_ptr(), 0, given["out"].nbytes
            )  # By no operator of torch's, which would be counted.

    with mock.patch.object(runtime.Launch, "__call__", hold), mock.patch.object(trial, "passes", lambda *_: True):
        yield launches


class Loop(NamedTuple):
    body: list[str]  # Its instructions' names.
    around: int  # The most instructions that a thread runs before and after it.


class MachineCode:
    def __init__(self, compiled: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
            listing, usage = (_cuobjdump(option, file) for option in ("-sass", "-res-usage"))
        self.registers, self.spilled_bytes = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
        found = _INSTRUCTION.findall(listing)
        index_of = {int(address, 16): index for index, (address, *_) in enumerate(found)}
        self._names = [name for _, _, name, _ in found]
        self._next: list[list[int]] = []  # The instructions that may follow each.
        for index, (_, predicate, name, operands) in enumerate(found):
            jumps = [index_of[int(re.search(r"0x(\w+)", operands)[1], 16)]] if name.startswith("BRA") else []
            goes_on = predicate or "P" in operands or not (jumps or name == "EXIT")
            self._next.append(jumps + [index + 1] * bool(goes_on and index + 1 < len(found)))

    @functools.cached_property
    def loops(self) -> list[Loop]:
        before, after = [0] * len(self._names), [0] * len(self._names)  # The longest ways that take no jump back.
        for index, following in enumerate(self._next):
            for later in (each for each in following if each > index):
                before[later] = max(before[later], before[index] + 1)
        for index, following in reversed(list(enumerate(self._next))):
            after[index] = max((after[later] + 1 for later in following if later > index), default=0)
        ends = [(first, last) for last, following in enumerate(self._next) for first in following if first < last]
        return [Loop(self._names[first : last + 1], before[first] + after[last]) for first, last in ends]


def _cuobjdump(option: str, file: Path) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"PATH": str(tool.parent)}  # It runs nvdisasm.
    return subprocess.run([tool, option, file], capture_output=True, text=True, check=True, env=environment).stdout
