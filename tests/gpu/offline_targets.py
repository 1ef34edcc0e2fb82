"""Compiles the kernels for GPUs that are not here. `test_kernels.py` runs this with Triton's interpreter off.

Each takes seconds, so this is a sample that has every kernel, format, dtype and target. `gpu_budget.py` has more.
"""

import itertools

import pytest
import torch
from gguf import GGMLQuantizationType as Q
from triton.runtime.errors import OutOfResources

import gpu_model_counts
from gpu_kernel_counts import Matmul, empty_matrix, gemm_counts, layer_matmuls, matmul_counts
from gpu_traffic import layer_bytes
from machine_code import CARDS, stand_in
from mllama_gguf.quant import QuantLinear, gpu
from mllama_gguf.quant.gpu import int8_launches, runtime
from simulated_gpu import Operators

CPU, OPS = torch.device("cpu"), torch.ops.mllama_gguf
DTYPES = torch.bfloat16, torch.float16, torch.float32
# Neither F16 nor BF16 meets its own dtype here, for which it would need no kernel.
FORMATS = list(zip(sorted(gpu.TYPES), itertools.cycle(CARDS), itertools.cycle(DTYPES)))


@pytest.fixture
def launches(target, monkeypatch):
    """Each `Launch` is repeated, and must then hand the driver the same without passing through Triton's JIT."""

    def twice(launch, *tensors, real=runtime.Launch.__call__):
        real(launch, *tensors)
        with monkeypatch.context() as patch:
            patch.setattr(launch, "kernel", None)
            real(launch, *tensors)
        direct, first = listed.pop(), listed[-1]
        assert (direct.code, direct.grid) == (first.code, first.grid)
        assert all(direct.arguments[name] is value for name, value in first.arguments.items())

    monkeypatch.setattr(runtime.Launch, "__call__", twice)
    with stand_in(target) as listed:
        yield listed


def names(launches):
    return [each.kernel.__name__ for each in launches]


def multiply(tokens, rows, length, qtype, dtype, int8_tokens=0):
    x, bias = torch.zeros(tokens, length, dtype=dtype), torch.zeros(rows, dtype=dtype)
    packed = torch.zeros_like(empty_matrix(qtype, rows, length), device=CPU)
    assert gpu.linear(x, packed, qtype, bias, int8_tokens).shape == (tokens, rows)


def misses(counts):
    return {name: count.value for name, count in counts.items() if not count.met}


@pytest.mark.parametrize(("qtype", "target", "dtype"), FORMATS, ids=lambda each: getattr(each, "name", str(each)))
def test_each_format_with_ragged_rows(qtype, target, dtype, launches):
    multiply(3, 19, 2304, qtype, dtype)
    multiply(70, 19, 2304, qtype, dtype)
    assert names(launches) == ["product"] + ["expand"] * (qtype not in (Q.F16, Q.BF16))
    (loop,) = launches[0].code.loops
    assert bool(loop.starting("HMMA")) == (target > 75 and dtype != torch.float32)
    assert not loop.starting("BAR", "LDS", "STS")


@pytest.mark.parametrize(("qtype", "target", "dtype"), FORMATS, ids=lambda each: getattr(each, "name", str(each)))
def test_each_format_is_rounded(qtype, target, dtype, launches):
    x, packed = torch.empty(70, 2304, dtype=dtype), empty_matrix(qtype, 19, 2304)
    int8_launches.Rounding(runtime.Matmul.of(x, packed, qtype.value))(x, packed)
    assert names(launches) == ["balance", "round_both"]


@pytest.mark.parametrize("target", CARDS)
def test_the_int8_trial_runs_every_tile(target, launches):
    with Operators() as host:
        multiply(70, 32, 3072, Q.Q4_K, CARDS[target].dtype, int8_tokens=70)
    assert names(launches)[:3] == ["expand", "balance", "round_both"]
    assert names(launches)[-1] == ("finish" if target == 75 else "multiply")
    assert any(call.operator is torch.ops.aten._int_mm.default for call in host.calls) == (target == 75)
    tried = {tuple(each.arguments.values())[-4:] for each in launches if each.kernel.__name__ == "multiply"}
    assert tried == {tile[:4] for tile in int8_launches.tiles_for(CPU) if target > 75}


@pytest.mark.parametrize("target", [86])
def test_the_longest_row_that_int8_takes(launches):
    multiply(70, 32, int8_launches._MAX_LENGTH, Q.Q4_K, torch.bfloat16, int8_tokens=70)
    assert names(launches)[-3:] == ["balance", "round_both", "multiply"]


@pytest.mark.parametrize("target", [86])
def test_a_tile_that_does_not_fit_is_refused(launches, monkeypatch):
    monkeypatch.setattr(
        "mllama_gguf.quant.gpu.int8.tiles_for", lambda _: [int8_launches.Tile(64, 64, 256, False, 4, 5)]
    )
    with pytest.raises(OutOfResources, match="shared memory"):
        multiply(70, 32, 3072, Q.Q4_K, torch.bfloat16, int8_tokens=70)


@pytest.mark.parametrize("target", CARDS)
@pytest.mark.parametrize("in_float32", [False, True])
def test_attention_and_the_norm(target, in_float32, launches):
    dtype = torch.float32 if in_float32 else CARDS[target].dtype
    q, pool = torch.empty(1, 1, 32, 128, dtype=dtype), torch.empty(1, 8, 128, 128, dtype=dtype)
    OPS.triton_attention(q, pool, pool, torch.ones(1, 1).long(), torch.ones(1, 1024).long(), q.new_empty(128), 1e-5)
    OPS.triton_rms_norm(torch.empty(1, 4096), q.new_empty(4096), 1e-5)
    assert names(launches) == ["attend_to_split", "merge_splits", "rms_norm"]


def test_the_11b_is_within_its_budget(tmp_path):
    file = gpu_model_counts.hollow_11b(tmp_path)
    counts = gpu_model_counts.step_counts(file) | gpu_model_counts.first_run_counts(file, 90)
    assert not [name for name in misses(counts) if "time" not in name]


def test_the_matmuls_of_q4_k_m_are_within_their_budget():
    matmuls = layer_matmuls(90, "Q4_K", 1)
    assert not misses(matmul_counts(matmuls))
    assert min(each.instructions for each in matmuls) > 3  # A mask and a multiply-add for each weight, and their use.


@pytest.mark.parametrize("target", [86, 89, 90, 120])
def test_the_int8_gemm_is_within_its_budget(target):
    assert not misses(gemm_counts(target))


def test_a_count_over_its_budget_is_a_miss():
    assert misses(matmul_counts([Matmul("down", "Q4_K", 1, 5.6, 81, 0, 0, 128)])) == {"Registers": 81}


def test_the_bytes_of_an_expanded_layer():
    x, packed = torch.empty(1, 400, 512, dtype=torch.bfloat16, device="meta"), empty_matrix(Q.Q4_K, 256, 512)
    layer, expanded, out = QuantLinear(packed, Q.Q4_K, x.new_empty(256)), 2 * 256 * 512, 2 * 400 * 256
    with torch.no_grad():
        moved = layer_bytes(torch.nn.Sequential(layer), {"input": x}, 89)
    assert moved == packed.nbytes + 2 * expanded + x.nbytes + layer.bias.nbytes + out
