"""One IREE module for this machine's CPU, with a function for each program."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from iree import runtime
from iree.compiler import CompilerToolError, compile_file
from torch.export import ExportedProgram

from mllama_gguf.export.driver import Call
from mllama_gguf.export.manifest import WEIGHTS, Manifest
from mllama_gguf.export.programs import Program, Tensors
from mllama_gguf.export.targets.base import Target
from mllama_gguf.export.targets.lowering import SCOPE, Module

SOURCE, MODULE = "model.mlir", "model.vmfb"
_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-const-expr-hoisting=false",  # Or it expands parts of every matrix on loading, and keeps them.
    "--iree-opt-const-eval=false",
    "--iree-stream-partitioning-favor=min-peak-memory",
]
_TOLERANCE = 1e-3  # Of the largest expected value.


class Iree(Target):
    runs_our_kernels = False

    def __init__(self) -> None:
        self._module = Module()

    def add(self, folder: Path, program: Program, traced: ExportedProgram) -> str:
        self._module.add(program.name, traced, list(program.weights))
        return MODULE

    def finish(self, folder: Path, manifest: Manifest) -> None:
        (folder / SOURCE).write_text(self._module.text(), encoding="utf-8")
        try:
            compile_file(str(folder / SOURCE), output_file=str(folder / MODULE), extra_args=_FLAGS)
        except CompilerToolError as error:
            cause = next((line for line in str(error).splitlines() if "error" in line), str(error))
            raise OSError(f"IREE could not compile the programs: {cause:.500}") from error
        manifest["compile"] = " ".join(["iree-compile", SOURCE, *_FLAGS, "-o", MODULE])
        for name, entry in manifest["programs"].items():
            entry["weights"] = []  # They are parameters of the module.
            entry["commands"] = _commands(folder, name, entry["samples"][0])

    def load(self, folder: Path, manifest: Manifest) -> Call:
        config, weights = runtime.Config("local-task"), runtime.ParameterIndex()
        weights.load(str(folder / WEIGHTS))
        *_, module = runtime.load_vm_modules(
            runtime.create_io_parameters_module(config.vm_instance, weights.create_provider(scope=SCOPE)),
            runtime.create_hal_module(config.vm_instance, config.device),
            runtime.VmModule.mmap(config.vm_instance, str(folder / MODULE)),
            config=config,
        )
        held: dict[str, Any] = {}  # The state, in the runtime's own buffers from its first use on.

        def call(name: str, inputs: Tensors, state: Tensors) -> Tensors:
            entry = manifest["programs"][name]
            for key in state.keys() - held.keys():
                held[key] = runtime.asdevicearray(config.device, state[key].numpy())
            arguments = [inputs[each["name"]].numpy() for each in entry["inputs"]]
            results = module[name](*arguments, *(held[key] for key in entry["state"]))
            outputs = zip(entry["outputs"], results if isinstance(results, tuple) else [results], strict=True)
            return {each["name"]: torch.from_numpy(result.to_host().copy()) for each, result in outputs}

        return call


def _commands(folder: Path, name: str, sample: dict[str, Any]) -> dict[str, str]:
    """To run in the export's folder. The flags are in files, since the 11B's programs take 83 inputs."""
    expected = [file["npy"] for file in sample["expected"].values()]
    largest = max(float(np.abs(np.load(folder / file)).max()) for file in expected)
    files = {
        f"{name}.flags": [
            *(f"--module={MODULE}", f"--parameters={SCOPE}={WEIGHTS}", "--device=local-task", f"--function={name}"),
            *(f"--input=@{file['npy']}" for file in sample["inputs"].values()),
        ],
        f"{name}.expected.flags": [
            *(f"--expected_output=@{file}" for file in expected),
            f"--expected_f32_threshold={_TOLERANCE * largest:.3g}",
        ],
    }
    for file, flags in files.items():
        (folder / file).write_text("".join(f"{flag}\n" for flag in flags), encoding="utf-8")
    given, wanted = (f"--flagfile={file}" for file in files)
    return {"run": f"iree-run-module {given} {wanted}", "benchmark": f"iree-benchmark-module {given}"}
