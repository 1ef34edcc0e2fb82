"""AOTInductor and IREE, with their real compilers and runtimes."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from iree.compiler import compile_str
from safetensors.torch import save_file

from mllama_gguf import export_programs
from mllama_gguf.export.targets import iree
from mllama_gguf.export.targets.lowering import Module
from mllama_gguf.mllama.vision import attention_biases
from mllama_gguf.quant import dequantize, int8
from support import blocks, exports, tiny

REQUEST = {"prompt": exports.PROMPTS, "image": exports.IMAGES, "max_length": 64}
START = """
import json, sys, numpy, torch, mllama_gguf.quant
from safetensors.torch import load_file
entry, weights = json.load(open("manifest.json"))["programs"]["decode"], load_file("weights.safetensors")
read = lambda files: [torch.from_numpy(numpy.load(file["npy"])) for file in files.values()]
program = torch._C._aoti.AOTIModelPackageLoader(entry["file"], "model", False, 1, -1)
(logits,) = program.run([*read(entry["samples"][0]["inputs"]), *map(weights.get, entry["weights"])])
torch.testing.assert_close([logits], read(entry["samples"][0]["expected"]), atol=0.1, rtol=0)
"""


@pytest.mark.slow
def test_aoti(tmp_path, load):
    """In 8 bits, inductor's last bit before the tower would become a whole step of rounding, and flip near ties."""
    export_programs(tiny.Q4_K_M, tmp_path, target="aoti", vision_precision="full", **REQUEST)
    exports.assert_generates_as_eager(tmp_path, load(tiny.Q4_K_M, vision_precision="full"))
    no_compiler = {"CXX": str(tmp_path / "absent"), "PATH": "", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", START], cwd=tmp_path, env=os.environ | no_compiler, check=True)


@pytest.mark.slow
@pytest.mark.skipif(not int8.is_available(), reason="needs AVX2 or NEON dot products")
def test_aoti_keeps_the_bits_of_an_8_bit_vision_layer(tmp_path, load):
    tower = load(tiny.Q4_K_M).model.v
    x = torch.randn(1, 2, tower.config.tile_tokens + 7, tower.config.width)
    inputs = x, *attention_biases(x, torch.tensor([[True, False]]), tower.config)
    with torch.no_grad():
        program, want = torch.export.export(tower.global_blk[0], inputs), tower.global_blk[0](*inputs)
    assert "int8_attention" in program.graph_module.code
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "layer.pt2"))
    assert torch.equal(torch._inductor.aoti_load_package(package)(*inputs), want)


@pytest.mark.slow
def test_iree(tmp_path, thin, pipe):
    export_programs(thin, tmp_path, target="iree", **REQUEST)
    exports.assert_generates_as_eager(tmp_path, pipe)
    assert (tmp_path / "model.vmfb").stat().st_size < tiny.F16.stat().st_size

    def run(line):
        tool, *flags = shlex.split(line)
        return subprocess.run([Path(sys.executable).with_name(tool), *flags], cwd=tmp_path, capture_output=True)

    programs = exports.manifest_of(tmp_path)["programs"]
    for entry in programs.values():
        result = run(entry["commands"]["run"])
        assert (result.returncode, b"[SUCCESS]" in result.stdout) == (0, True)
    result = run(programs["decode"]["commands"]["benchmark"] + " --benchmark_min_time=2x")
    assert (result.returncode, b"BM_decode" in result.stdout) == (0, True)

    path = tmp_path / programs["decode"]["samples"][0]["expected"]["logits"]["npy"]
    np.save(path, np.load(path) * np.float32(1.01))
    assert run(programs["decode"]["commands"]["run"]).returncode


@pytest.mark.slow
def test_iree_expands_every_type_as_gguf_does(tmp_path):
    class Expand(torch.nn.Module):
        def forward(self, *packed):
            return tuple(map(dequantize, packed, blocks.TYPES))

    matrices = {qtype.name: blocks.random_matrix(qtype, 3, 512) for qtype in blocks.TYPES}
    packed, module = {name: matrix[0] for name, matrix in matrices.items()}, Module()
    module.add("expand", torch.export.export(Expand(), tuple(packed.values())), list(packed))
    (tmp_path / iree.MODULE).write_bytes(compile_str(module.text(), extra_args=iree._FLAGS))
    save_file(packed, tmp_path / "weights.safetensors")
    entry = {"inputs": [], "state": [], "outputs": [{"name": name} for name in packed]}
    got = iree.Iree().load(tmp_path, {"programs": {"expand": entry}})("expand", {}, {})
    for name, (_, want) in matrices.items():
        assert (got[name] - want).abs().max() <= 1e-6 * want.abs().max(), name  # It may fuse a multiply and an add.
