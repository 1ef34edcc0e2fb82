"""Compiles the kernels for GPUs that are not here. `test_kernels.py` runs this with Triton's interpreter off.

Each takes seconds, so this is a sample that has every kernel, format, dtype and target. `gpu_budget.py` has more.
"""

import itertools
import sys

import pytest
import torch
from gguf import GGMLQuantizationType as Q

import gpu_budget
from machine_code import MachineCode, held_launches
from mllama_gguf.quant import gpu
from mllama_gguf.quant.gpu import operators
from support.blocks import random_matrix

SHARED_BYTES = {75: 64 << 10, 80: 99 << 10, 89: 99 << 10, 90: 227 << 10}  # sm_80's is that of its consumer GPUs.
TARGETS = [(75, torch.float16), (80, torch.bfloat16), (89, torch.float32), (90, torch.float16)]


def assert_builds(launch, capability, tile=0):
    compiled = launch.compiled(capability, launch.kernel.tiles[tile])
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= SHARED_BYTES[capability]
    return compiled


@pytest.mark.parametrize(("qtype", "target"), list(zip(sorted(gpu.TYPES), itertools.cycle(TARGETS))), ids=str)
def test_each_format_with_ragged_rows(qtype, target):
    (capability, dtype), packed = target, random_matrix(qtype, 19, 1280)[0]
    tokens = 3 if capability >= 80 else 1
    with held_launches() as launches:
        operators.product(torch.empty(tokens, 1280, dtype=dtype), packed, qtype)
        operators.expand(packed, qtype, dtype)
    product, *_ = (assert_builds(launch, capability) for launch in launches)
    (loop,) = MachineCode(product).loops
    assert any(name.startswith("HMMA") for name in loop.body) == (tokens > 1 and dtype != torch.float32)
    assert not any(name.startswith(("BAR", "LDS", "STS")) for name in loop.body)


@pytest.mark.parametrize(("capability", "dtype"), TARGETS, ids=str)
def test_attention_and_the_norm(capability, dtype):
    q, pool = torch.empty(1, 1, 32, 128, dtype=dtype), torch.empty(1, 8, 128, 128, dtype=dtype)
    lengths, slots, norm = torch.ones(1, 1).long(), torch.ones(1, 1024).long(), q.new_empty(128)
    operators._tune_attention.cache_clear()
    with held_launches() as launches:
        operators.attend(q, pool, pool, lengths, slots, norm, 1e-5)
        operators.rms_norm(torch.empty(1, 4096), q.new_empty(4096), 1e-5)
    tuning, *launches = launches[:1] + launches[-3:]
    assert (int(tuning.arguments["lengths"]), tuning.arguments["norm"] is None) == (4096, False)
    for launch in launches:
        assert_builds(launch, capability)
    if dtype == torch.bfloat16:  # Tuning passes over a tile that does not fit.
        assert_builds(launches[0], capability, tile=1)


def test_the_step_is_within_its_budget(tmp_path):
    gpu_budget.make_full_size.write(file := tmp_path / "11b.gguf", gpu_budget.make_full_size.SIZES["11b"], hollow=True)
    counts = [count for count in gpu_budget.step_counts(file) if "time" not in count.name]
    assert [count.misses for count in counts] == [False] * 3


@pytest.mark.parametrize(("case", "tokens"), [("qkv with Q6_K", 1), ("swiglu", 8), ("output", 8)])
def test_the_matmuls_of_q4_k_m_are_within_their_budget(case, tokens):
    launch = gpu_budget.layer_matmuls(Q.Q4_K, tokens)[case]
    counts = list(gpu_budget.target_counts(gpu_budget.loop_counts(case, launch, 90, launch.kernel.tiles[-1])))
    assert not [count for count in counts if count.misses]
    assert counts[0].value > 3  # A mask and a multiply-add for each weight, and their use.


@pytest.mark.parametrize(("registers", "status"), [(80, 0), (81, 1)])
def test_a_miss_is_the_exit_status(registers, status, monkeypatch, capsys):
    found = [gpu_budget.Matmul("down", "Q4_K", 1, 5.0, registers, 0, 0, 128)]
    monkeypatch.setattr(gpu_budget, "all_counts", lambda *_: iter([{"sm_90": list(gpu_budget.target_counts(found))}]))
    monkeypatch.setattr(sys, "argv", ["gpu_budget.py"])
    assert gpu_budget.main() == status
    assert ("MISS" in capsys.readouterr().out) == status
