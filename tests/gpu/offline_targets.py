"""Compiles every kernel for GPUs that are not here. `test_kernels.py` runs this with Triton's interpreter off."""

import runpy

import pytest
import torch
from gguf import GGMLQuantizationType as Q
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code

from mllama_gguf.quant import gpu
from mllama_gguf.quant.gpu import kernels, operators
from support.targets import build

SHARED_BYTES = {75: 64 << 10, 80: 99 << 10, 90: 227 << 10}  # For a program. That of sm_80 is its consumer GPUs'.


@pytest.mark.parametrize("name", kernels.TILES)
@pytest.mark.parametrize(("capability", "dtype"), [(75, "fp16"), (80, "bf16"), (90, "bf16")])
@pytest.mark.parametrize("qtype", sorted(gpu.TYPES), ids=lambda qtype: qtype.name)
def test_it_compiles_and_fits(name, capability, dtype, qtype):
    compiled = build(name, qtype, dtype, capability)
    assert compiled.asm["cubin"]
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= SHARED_BYTES[capability]
    if name == "few_tokens" and capability >= 80:
        assert "mma" in compiled.asm["ptx"]


@pytest.mark.parametrize("name", kernels.TILES)
def test_float32_compiles_and_fits(name):
    assert build(name, Q.Q4_K, "fp32", 80).metadata.shared <= SHARED_BYTES[80]


@pytest.mark.parametrize("name", kernels.TILES)
def test_inductors_copy_of_the_source_compiles(name, tmp_path):
    source = user_defined_triton_kernel_transitive_closure_source_code(getattr(kernels, name))
    (tmp_path / "copy.py").write_text(f"import triton\nimport triton.language as tl\n\n@triton.jit\n{source}")
    assert build(name, Q.Q6_K, "bf16", 90, kernel=runpy.run_path(tmp_path / "copy.py")[name]).asm["cubin"]


def test_the_compile_cache_knows_the_kernels():
    find = torch._library.triton.get_triton_kernels_for_op
    assert set(find(operators.product._qualname)) == {kernels.one_token, kernels.few_tokens}
    assert find(operators.expand._qualname) == [kernels.expand_rows]
