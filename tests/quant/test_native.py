import platform
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf.quant import library, native
from mllama_gguf.quant.ggml_types import BLOCK_SIZES, ExtraType
from support import driver, ggml, relative_error, threads
from support.blocks import BEYOND_GGUF, BLOCK_TYPES, NATIVE_TYPES, expanded, random_bytes, random_matrix, with_scales

each_type = pytest.mark.parametrize("qtype", NATIVE_TYPES, ids=lambda qtype: qtype.name)
each_block_type = pytest.mark.parametrize("qtype", BLOCK_TYPES, ids=lambda qtype: qtype.name)
GEMM = 35  # More tokens than any build gives to the GEMV of a block format.


def on_the_grid(tokens, length):
    """Activations that rounding to 8 bits leaves as they are, with a different scale for each 32."""
    steps = torch.randint(-127, 128, (tokens, length // 32 + 1, 32))
    steps[..., 5], steps[..., 20] = 127, -127
    return (steps * 2.0 ** torch.randint(-9, -3, (tokens, length // 32 + 1, 1))).flatten(1)[:, :length]


def assert_equals_gguf(qtype, rows, length, tokens):
    (packed, weight), x = random_matrix(qtype, rows, length), on_the_grid(tokens, length)
    error = (native.linear(x, packed, qtype) - x.double() @ weight.double().T).abs()
    assert (error <= 1e-6 * (x.abs() @ weight.abs().T)).all()


@each_type
def test_matmul_equals_gguf(each_build, qtype):
    for tokens in 1, 2, 3, 4, 5, 7, 13, GEMM:
        assert_equals_gguf(qtype, 1, 256, tokens)
        assert_equals_gguf(qtype, 67, 1280, tokens)


@each_type
def test_rows_that_end_inside_a_block_of_256(each_build, qtype):
    unit = BLOCK_SIZES[qtype][0]
    for length in {1: (1, 39, 588), 32: (32, 576, 736), 64: (64, 448), 128: (128, 640), 256: (768,)}[unit]:
        for tokens in 1, 3, 9, GEMM:
            assert_equals_gguf(qtype, 7, length, tokens)


@pytest.mark.parametrize("qtype", [Q.F16, Q.Q4_K, Q.Q6_K, Q.Q5_0], ids=lambda qtype: qtype.name)
@pytest.mark.parametrize(
    ("rows", "length", "tokens"),
    [(35, 4096 + 512, 2), (35, 8192 + 256, 9), (67, 2048 + 256, GEMM), (3, 32768 + 256, 16), (33, 256, 777)],
)
def test_long_rows_and_many_tokens(each_build, qtype, rows, length, tokens):
    assert_equals_gguf(qtype, rows, length, tokens)


@pytest.mark.parametrize("qtype", [Q.F16, Q.BF16, ExtraType.F8_E4M3], ids=lambda qtype: qtype.name)
def test_floats_by_slices_of_torchs_matmul(each_build, monkeypatch, qtype):
    monkeypatch.setattr(library, "multiplies_floats_best", lambda: False)
    monkeypatch.setattr(native, "_SLICE", 20 * 588)
    assert_equals_gguf(qtype, 67, 588, 40)


@each_type
def test_each_weight_is_unpacked_exactly(each_build, qtype):
    packed, weight = random_matrix(qtype, 9, 256)
    # 127 rounds to itself with a scale of 1.
    torch.testing.assert_close(
        native.linear(127 * torch.eye(256), packed, qtype), 127 * weight.T, rtol=0, atol=2e-7 * 127 * weight.abs().max()
    )


@each_block_type
def test_rounding_activations_costs_under_one_percent(qtype):
    packed, weight = random_matrix(qtype, 256, 1024)
    x = torch.randn(3, 1024)
    assert relative_error(native.linear(x, packed, qtype), x @ weight.T) < 0.01


@each_block_type
def test_extreme_values_do_not_saturate(each_build, qtype):
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 512)
    for byte in 0x00, 0x7F, 0x80, 0xFF:
        data = with_scales(np.full_like(random_bytes(qtype, 3, 512), byte), qtype)
        want = (x.double() @ expanded(data, qtype).double().T).float()
        for tokens in [0], [1], [0, 1], [0, 1] * GEMM:
            got = native.linear(x[tokens], torch.from_numpy(data), qtype)
            torch.testing.assert_close(got, want[tokens], rtol=1e-5, atol=1e-5)


@each_type
@pytest.mark.parametrize("size", [2.0**-90, 2.0**90])
def test_tiny_and_huge_activations(each_build, qtype, size):
    packed, x = random_matrix(qtype, 5, 256)[0], torch.randn(GEMM, 256)
    for tokens in 1, 5, GEMM:
        assert torch.equal(
            native.linear(x[:tokens] * size, packed, qtype), native.linear(x[:tokens], packed, qtype) * size
        )


def test_every_half_precision_value(each_build):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    out = native.linear(torch.ones(1), halves[:, None].view(torch.uint8), Q.F16)
    torch.testing.assert_close(out, halves.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("qtype", BEYOND_GGUF, ids=lambda qtype: qtype.name)
def test_both_passes_equal_ggml(each_build, qtype):
    """A row is one block. One with a scale that is not finite would spoil the row before it, so it is left out."""
    packed, want = map(torch.from_numpy, ggml.sample(qtype))
    finite = want.isfinite().all(1)
    packed, want = packed[finite], want[finite]
    # 127 rounds to itself with a scale of 1.
    assert torch.equal(native.linear(127 * torch.eye(want.shape[1]), packed, qtype), 127 * want.T)
    assert torch.equal(native.input_gradient(torch.eye(len(want)), packed, qtype), want)


@pytest.mark.parametrize("tokens", [1, GEMM])
def test_every_8_bit_float(each_build, tokens):
    packed, want = map(torch.from_numpy, ggml.sample(ExtraType.F8_E4M3))
    out = native.linear(torch.ones(tokens, 1), packed, ExtraType.F8_E4M3)
    torch.testing.assert_close(out, want.T.expand(tokens, -1), rtol=0, atol=0, equal_nan=True)


@each_type
def test_zeros_stay_zero_and_what_is_not_finite_shows(each_build, qtype):
    packed, x = random_matrix(qtype, 5, 256)[0], torch.randn(GEMM, 256)
    x[0], x[1, 77], x[2, 200] = 0, torch.nan, torch.inf
    alone = torch.stack([native.linear(row, packed, qtype) for row in x[:5]])
    for out in alone, native.linear(x[:5], packed, qtype), native.linear(x, packed, qtype):
        assert (out[0] == 0).all()
        assert not out[1:3].isfinite().any()
        assert out[3:].isfinite().all()


@each_type
def test_a_token_has_the_same_bits_whatever_the_others(each_build, qtype):
    packed, x = random_matrix(qtype, 5, 4096 + 512)[0], torch.randn(GEMM, 4096 + 512)
    prefill, decode = native.linear(x, packed, qtype), native.linear(x[:, None], packed, qtype)[:, 0]
    assert torch.equal(native.linear(x[3:10], packed, qtype), prefill[3:10])
    for rows in 1, 3:
        assert torch.equal(native.linear(x[2 : 2 + rows, None], packed, qtype)[:, 0], decode[2 : 2 + rows])
    assert torch.equal(decode, prefill) if qtype in BLOCK_TYPES else relative_error(decode, prefill) < 1e-6


@pytest.mark.parametrize("qtype", [Q.Q4_K, Q.Q6_K, Q.Q8_0], ids=lambda qtype: qtype.name)
def test_every_number_of_tokens_gives_the_bits_of_one(each_build, qtype):
    packed, x = random_matrix(qtype, 21, 512)[0], torch.randn(39, 512)
    alone = torch.stack([native.linear(row, packed, qtype) for row in x])
    for tokens in range(2, len(x) + 1):
        assert torch.equal(native.linear(x[:tokens], packed, qtype), alone[:tokens])


@pytest.mark.parametrize("length", [32, 576])
def test_a_row_has_the_same_bits_whatever_the_others(each_build, length):
    packed, x = random_matrix(Q.Q8_0, 19, length)[0], torch.randn(GEMM, length)
    for tokens in x[:1], x[:3], x:
        want = native.linear(tokens, packed, Q.Q8_0)
        for rows in range(1, len(packed)):
            assert torch.equal(native.linear(tokens, packed[:rows], Q.Q8_0), want[:, :rows])


@each_type
def test_strided_unaligned_and_empty_inputs(each_build, qtype):
    packed = random_matrix(qtype, 10, 256)[0]
    unaligned = torch.cat([packed.new_zeros(1), packed.flatten()])[1:].view(packed.shape)
    for tokens in 1, 6:
        x = torch.randn(256, tokens).T
        want = native.linear(x.contiguous(), packed, qtype)
        assert torch.equal(native.linear(x, unaligned, qtype), want)
        assert torch.equal(
            native.linear(torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape), packed, qtype), want
        )
        assert torch.equal(native.linear(x, packed[::2], qtype), want[:, ::2])
    assert native.linear(x[:0], packed, qtype).shape == (0, 10)


@pytest.mark.parametrize("qtype", [Q.F16, Q.Q4_K], ids=lambda qtype: qtype.name)
@pytest.mark.parametrize("tokens", [1, 2, 21, GEMM])
def test_threads_and_concurrent_callers_change_nothing(each_build, qtype, tokens):
    packed, inputs = random_matrix(qtype, 701, 512)[0], torch.randn(4, tokens, 512)
    with threads(1):
        want = torch.stack([native.linear(x, packed, qtype) for x in inputs])
    for count in 2, 5:
        with threads(count), ThreadPoolExecutor(4) as pool:
            assert torch.equal(torch.stack(list(pool.map(lambda x: native.linear(x, packed, qtype), inputs))), want)


@pytest.mark.slow
@pytest.mark.parametrize("_kernel_build", ["emulated neon"], indirect=True)
def test_an_arm_processor_without_dot_products_gets_the_portable_kernels(_kernel_build):
    program = _kernel_build[1].process.args[-2]
    for name, status in ("neon", 3), ("avx2", 3), ("avx_vnni", 3), ("vnni", 3), ("portable", 0):
        command = [shutil.which("qemu-aarch64"), "-cpu", "cortex-a53", program, name]
        assert subprocess.run(command, stdin=subprocess.DEVNULL).returncode == status


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.parametrize(
    ("processor", "want"),
    [
        ("Haswell", b"avx2 portable"),
        ("Haswell,-xsave", b"portable"),
        ("Haswell,-avx2", b"portable"),
        ("Nehalem", b"portable"),
    ],
)
def test_an_older_x86_processor_gets_only_what_it_can_run(processor, want):
    program = (
        "import ctypes, sys; kernels = ctypes.CDLL(sys.argv[1]).mllama_kernels;"
        "print(*(name for name in sys.argv[2:] if kernels(name.encode())))"
    )
    python = sys.executable, "-S", "-c", program, library._library()._name, *library.INSTRUCTION_SETS
    assert subprocess.run(["qemu-x86_64", "-cpu", processor, *python], capture_output=True).stdout.strip() == want


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs objdump for x86-64")
@pytest.mark.parametrize("build", ["installed", pytest.param("wheel", marks=pytest.mark.slow)])
def test_the_avx_vnni_kernels_have_no_instruction_of_avx512(build, tmp_path):
    """A processor with both would run one unnoticed. Each instruction set's code lies together in the library."""
    file = library._library()._name if build == "installed" else driver.library_in("manylinux_2_28_x86_64", tmp_path)
    code = subprocess.check_output(["objdump", "--disassemble", "--insn-width=15", file], text=True)
    kernels = code[code.index("{vex} vpdp") : code.rindex("{vex} vpdp")]
    evex = ":\t62 "
    assert evex in code
    assert kernels.count(evex) == 0
    assert kernels.count("{vex} vpdp") == kernels.count("vpdp") > 1000


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/cpuinfo")
def test_this_processor_gets_all_that_linux_finds_in_it():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"vnni": {"avx512_vnni", "avx512vl", "avx512bw"}, "avx_vnni": {"avx_vnni"}, "avx2": {"avx2", "fma", "f16c"}}
    assert [name for name in library.runnable() if name in needs] == [name for name in needs if needs[name] <= flags]


@pytest.mark.parametrize("streams", library.READ_STREAMS)
def test_reading_stays_inside_its_bytes(each_build, streams):
    for count in 1, 127, 128 * streams, 4096 * streams + 129, 200_001:
        library.read(torch.ones(count + 1, dtype=torch.uint8)[1:], streams)


@pytest.mark.parametrize(("qtype", "length"), [(Q.F16, 300), (Q.Q4_K, 256)])
def test_a_thread_with_a_small_stack_can_multiply(qtype, length):
    (packed, _), x = random_matrix(qtype, 70, length), torch.randn(9, length)
    want, before = native.linear(x, packed, qtype), threading.stack_size(128 << 10)  # musl's default.
    try:
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(native.linear, x, packed, qtype).result(), want)
    finally:
        threading.stack_size(before)


def test_q8_0_keeps_an_outlier_from_the_next_16_activations(each_build):
    (packed, weight), x = random_matrix(Q.Q8_0, 9, 32), on_the_grid(2, 32)
    x[:, :16] *= 2
    for tokens in x, x[:1]:
        assert relative_error(native.linear(tokens, packed, Q.Q8_0), tokens @ weight.T) < 1e-6


@pytest.mark.parametrize("tokens", [1, 40])
def test_opcheck(tokens):
    arguments = torch.randn(tokens, 256, requires_grad=True), random_matrix(Q.Q6_K, 5, 256)[0], Q.Q6_K.value
    assert set(torch.library.opcheck(torch.ops.mllama_gguf.linear, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("x", "packed", "message"),
    [
        (torch.zeros(1, 512), torch.zeros(2, 144, dtype=torch.uint8), "rows hold 256"),
        (torch.zeros(1, 256), torch.zeros(144, dtype=torch.uint8), "bytes per row"),
        (torch.zeros(1, 256), torch.zeros(2, 144), "uint8"),
        (torch.zeros(1, 256).long(), torch.zeros(2, 144, dtype=torch.uint8), "int64"),
        (torch.zeros(1, 256), torch.zeros(2, 144, dtype=torch.uint8, device="meta"), "on meta"),
    ],
)
def test_bad_arguments_never_reach_native_code(x, packed, message):
    with pytest.raises(ValueError, match=message):
        native.linear(x, packed, Q.Q4_K)


@pytest.mark.parametrize(("qtype", "error"), [(1000, ValueError), (Q.I8, ValueError), (Q.F32, RuntimeError)])
def test_types_without_a_kernel_are_refused(qtype, error):
    with pytest.raises(error, match=r"1000|I8|F32"):
        native.linear(torch.zeros(1, 1), torch.zeros(2, 4, dtype=torch.uint8), qtype)
