"""PyTorch's two archives: a `torch.export` program, and the machine code that AOTInductor makes of one."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.export import ExportedProgram

from mllama_gguf.export.driver import Call
from mllama_gguf.export.manifest import WEIGHTS, Manifest
from mllama_gguf.export.programs import Program, Tensors
from mllama_gguf.export.targets.base import Target
from mllama_gguf.internals import aoti, find_cpp_compiler


class Pt2(Target):
    def add(self, folder: Path, program: Program, traced: ExportedProgram) -> str:
        traced.example_inputs = None  # Or the archive would hold the weights.
        for node in traced.graph.nodes:
            node.meta.pop("stack_trace", None)  # Most of its size, and this machine's paths.
        torch.export.save(traced, archive := io.BytesIO())  # Its own writer aborts the process on a full disk.
        (folder / (name := f"{program.name}.pt2")).write_bytes(archive.getbuffer())
        return name

    def load(self, folder: Path, manifest: Manifest) -> Call:
        weights, entries = load_file(folder / WEIGHTS), manifest["programs"]
        programs = {name: self._open(folder / entry["file"]) for name, entry in entries.items()}

        def call(name: str, inputs: Tensors, state: Tensors) -> Tensors:
            entry, tensors = entries[name], inputs | state | weights
            order = [*(each["name"] for each in entry["inputs"]), *entry["state"], *entry["weights"]]
            outputs = programs[name](*(tensors[argument] for argument in order))
            return {each["name"]: output for each, output in zip(entry["outputs"], outputs, strict=True)}

        return call

    def _open(self, path: Path) -> Callable[..., Sequence[Tensor]]:
        return torch.export.load(path).module()


class Aoti(Pt2):
    def check_tools(self) -> None:
        try:
            find_cpp_compiler()
        except RuntimeError:
            raise OSError("The target aoti needs a C++ compiler. Install GCC or Clang, or name one in $CXX.") from None

    def add(self, folder: Path, program: Program, traced: ExportedProgram) -> str:
        name = f"{program.name}.aoti.pt2"
        # The code that calls the kernels is long and straight, and optimising it only slows the compiler.
        settings = {"aot_inductor.compile_wrapper_opt_level": "O0"}
        aoti().aoti_compile_and_package(traced, package_path=str(folder / name), inductor_configs=settings)
        return name

    def _open(self, path: Path) -> Callable[..., Sequence[Tensor]]:
        return aoti().aoti_load_package(str(path))
