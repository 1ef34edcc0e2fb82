"""Compiles the Triton kernels for GPUs that are not here, and reads their machine code. The interpreter must be off."""

import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from mllama_gguf.quant.gpu import int8, linear_operators, runtime, support, trial
from simulated_gpu import Launch

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([A-Z0-9_.]+)([^;]*);")


class Card(NamedTuple):
    shared_bytes: int  # The most for one program.
    multiprocessors: int
    dtype: torch.dtype = torch.bfloat16  # Our default there.


CARDS = {
    75: Card(64 << 10, 40, torch.float16),  # T4
    86: Card(99 << 10, 82),  # RTX 3090
    89: Card(99 << 10, 128),  # RTX 4090
    90: Card(227 << 10, 132),  # H100
    120: Card(99 << 10, 170),  # RTX 5090
}


class Driver:
    """What Triton asks of a GPU's driver. It loads nothing, and lists the launches."""

    def __init__(self, target: int) -> None:
        self.target, self.utils = target, self
        self.launches: list[Launch] = []

    def get_current_device(self) -> "Driver":
        return self  # Triton keeps its kernels, and their launchers, by device.

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.target, 32)

    def get_device_properties(self, device: object) -> dict[str, int]:
        return {"max_shared_mem": CARDS[self.target].shared_bytes}

    def load_binary(self, name: str, cubin: bytes, *_: object) -> tuple:
        """No module, which Triton would unload through a later driver. The function's handle is its machine code."""
        code = _machine_code(cubin)
        warps = 4 * (512 // (8 * runtime.cdiv(code.registers, 8)))  # Four files of 512 registers a lane, in eights.
        return None, code, code.registers, code.spilled_bytes // 4, 32 * min(warps, 32)

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(x: int, y: int, z: int, stream: int, code: MachineCode, *rest: Any) -> None:
            arguments = dict(zip(source.fn.arg_names, rest[4:], strict=True))  # After metadata and hooks, two of each.
            self.launches.append(Launch(source.fn, (x, y, z), arguments, code))

        return launch


@contextmanager
def stand_in(target: int) -> Iterator[list[Launch]]:
    """The CPU and `meta` are that GPU, whose kernels are compiled, checked against its limits, listed and not run.

    With no results to judge, every trial passes, and int8's first tile is the fastest. A failure is raised.
    """
    previous, driver = triton.runtime.driver._active, Driver(target)
    triton.runtime.driver.set_active(driver)
    try:
        with (
            mock.patch.multiple(
                support,
                DEVICE_TYPES=("cpu", "meta"),
                capability=lambda _: divmod(target, 10),
                multiprocessors=lambda _: CARDS[target].multiprocessors,
            ),
            mock.patch.multiple(trial, verdicts={}, passes=lambda *_: True, trying=nullcontext, compiling=nullcontext),
            mock.patch.multiple(int8, fastest={}, _count_tokens=lambda *_: (1, 0)),
            mock.patch.object(int8.InInt8, "_recorded_tile", int8.InInt8._timed_tile),
            mock.patch.object(runtime, "seconds", lambda call, _: 1 if isinstance(call.func, int8.Unchecked) else 2),
            mock.patch.object(linear_operators, "plans", {}),
        ):
            yield driver.launches
    finally:
        triton.runtime.driver.set_active(previous)


@contextmanager
def uncompiled() -> Iterator[set[tuple[str, str]]]:
    """Within `stand_in`: the kernels that Triton would compile, by name and by its key. It skips them."""
    kernels = set()

    def skip(fn: Any, key: str, **_: object) -> bool:
        kernels.add((fn.name, key))
        return True

    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", skip):
        yield kernels


class Loop(NamedTuple):
    body: list[str]  # Its instructions' names.
    around: int  # The most instructions that a thread runs before and after it.

    def starting(self, *prefixes: str) -> list[str]:
        return [name for name in self.body if name.startswith(prefixes)]


class MachineCode:
    def __init__(self, cubin: bytes) -> None:
        self._cubin, usage = cubin, _cuobjdump("-res-usage", cubin)
        self.registers, self.spilled_bytes = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))

    @functools.cached_property
    def loops(self) -> list[Loop]:
        """The shortest first."""
        names, successors = _flow(_cuobjdump("-sass", self._cubin))
        before, after = [0] * len(names), [0] * len(names)  # The longest ways that take no jump back.
        for index, following in enumerate(successors):
            for later in (each for each in following if each > index):
                before[later] = max(before[later], before[index] + 1)
        for index, following in reversed(list(enumerate(successors))):
            after[index] = max((after[later] + 1 for later in following if later > index), default=0)
        ends = [(first, last) for last, following in enumerate(successors) for first in following if first < last]
        loops = [Loop(names[first : last + 1], before[first] + after[last]) for first, last in ends]
        return sorted(loops, key=lambda loop: len(loop.body))


_machine_code = functools.cache(MachineCode)


def _flow(listing: str) -> tuple[list[str], list[list[int]]]:
    """The instructions' names, and the instructions that may follow each."""
    found, successors = _INSTRUCTION.findall(listing), []
    index_of = {int(address, 16): index for index, (address, *_) in enumerate(found)}
    for index, (_, predicate, name, operands) in enumerate(found):
        jumps = [index_of[int(re.search(r"0x(\w+)", operands)[1], 16)]] if name.startswith("BRA") else []
        goes_on = predicate or "P" in operands or not (jumps or name == "EXIT")
        successors.append(jumps + [index + 1] * bool(goes_on and index + 1 < len(found)))
    return [name for _, _, name, _ in found], successors


def _cuobjdump(option: str, cubin: bytes) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"PATH": str(tool.parent)}  # It runs nvdisasm.
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        return subprocess.run([tool, option, file], capture_output=True, text=True, check=True, env=environment).stdout
