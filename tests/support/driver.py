"""Builds `driver.cpp` with the kernels, and stands in for `library.run` by talking to it."""

import ctypes
import shutil
import struct
import subprocess
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from filelock import FileLock

from mllama_gguf._version import VERSION
from mllama_gguf.quant import library, structs
from mllama_gguf.quant.formats.codebooks import TABLES

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "mllama_gguf" / "quant" / "csrc"
FUNCTIONS = ["mllama_init", *structs.FUNCTIONS]
_QEMU = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"

RUNNABLE = [] if library.why_unavailable() else library.runnable()
# With AVX-512, the sanitized build has that encoding of AVX-VNNI's instructions, which the processor may lack.
_AS_EVEX = ("-DAVX_VNNI_AS_EVEX",) * ("vnni" in RUNNABLE)
SANITIZED = [name for name in library.INSTRUCTION_SETS if name in RUNNABLE or (name == "avx_vnni" and _AS_EVEX)]


class Build(NamedTuple):
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()
    wheel: str | None = None  # The platform of the wheel whose library it runs, in place of the sources.


BUILDS = {
    "emulated": Build(("aarch64-linux-gnu-g++", "-O3", "-static"), _QEMU),
    "sanitized": Build(
        ("g++", "-O1", "-fsanitize=address", "--param=asan-instrumentation-with-call-threshold=0", *_AS_EVEX)
    ),
    "aarch64-wheel": Build(("aarch64-linux-gnu-g++",), _QEMU, "manylinux_2_28_aarch64"),
    "x86-wheel": Build(("g++",), (), "manylinux_2_28_x86_64"),
}


def wheel_for(platform):
    if not (wheel := next((ROOT / "dist").glob(f"mllama_gguf-{VERSION}-*-{platform}.whl"), None)):
        pytest.skip("needs `make wheels`")
    return wheel


def library_in(platform, folder):
    """That of a Linux wheel, extracted."""
    return zipfile.ZipFile(wheel_for(platform)).extract("mllama_gguf/quant/_kernels.abi3.so", folder)


def command(kind, folder):
    """What runs the driver, but for the instruction set. It is built once, however many workers ask."""
    (compiler, emulator, wheel), program = BUILDS[kind], folder / f"driver-{kind}"
    if missing := [name for name in (compiler[0], *emulator[:1]) if not shutil.which(name)]:
        pytest.skip(f"needs {missing}")
    with FileLock(f"{program}.lock"):
        if not program.exists():
            flags = "-std=c++17", "-ffp-contract=off", "-pthread", "-Wall", "-Werror", f"-I{SOURCES}"

            def build(out, *inputs):
                subprocess.run([*compiler, *flags, *inputs, "-o", out], check=True)
                return out

            if wheel:
                file = library_in(wheel, folder / kind)
                kernels = [file, f"-Wl,-rpath,{Path(file).parent}"]
            else:
                with ThreadPoolExecutor() as pool:
                    sources = SOURCES.glob("*.cpp")
                    kernels = list(pool.map(lambda source: build(f"{program}-{source.stem}.o", "-c", source), sources))
            build(program, Path(__file__).with_suffix(".cpp"), *kernels)
    return [*map(shutil.which, emulator[:1]), *emulator[1:], program]


class Driver:
    def __init__(self, command):
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"ASAN_OPTIONS": "detect_leaks=0"}
        )
        self._turn = threading.Lock()
        self._call("mllama_init", list(TABLES.values()))

    def run(self, function, argument):
        with self._turn:
            self._call(function, list(_words(argument)))

    def _call(self, function, fields):
        links = []  # The structures that are pointed to follow the first.
        for index, field in enumerate(fields):
            if isinstance(field, structs.Pointer):
                links += index, len(fields)
                fields[index] = 0
                fields += _words(field.target)

        def send(*values):
            self.process.stdin.write(b"".join(struct.pack("d" if type(v) is float else "q", v) for v in values))

        tensors = {index: field for index, field in enumerate(fields) if isinstance(field, torch.Tensor)}
        before = {index: ctypes.string_at(tensor.data_ptr(), _extent(tensor)) for index, tensor in tensors.items()}
        send(FUNCTIONS.index(function), len(fields), *(0 if i in tensors else f for i, f in enumerate(fields)))
        send(len(links) // 2, *links)
        send(len(tensors))
        for index, tensor in tensors.items():
            send(index, tensor.data_ptr() % 16, len(before[index]))
            self.process.stdin.write(before[index])
        self.process.stdin.flush()
        for index, tensor in tensors.items():
            after = self.process.stdout.read(len(before[index]))
            assert len(after) == len(before[index]), f"The kernels' process ended with {self.process.wait()}."
            if after != before[index]:
                ctypes.memmove(tensor.data_ptr(), after, len(after))

    def close(self):
        self.process.communicate()


def _words(argument):
    for (_, kind), value in zip(argument._fields_, argument.given, strict=True):
        if isinstance(value, structs.Struct):
            yield from _words(value)
        else:
            yield 0 if value is None else float(value) if kind is ctypes.c_double else value


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0
