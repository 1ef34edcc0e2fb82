"""Before sm_80, torch has no fused attention for bfloat16. Whichever device runs these is said to be such a GPU."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Q
from torch.utils._python_dispatch import TorchDispatchMode

from mllama_gguf import load_model, load_pipeline, load_transformer
from mllama_gguf.diffusion.layers import UnalignedLinear
from mllama_gguf.quant import gpu, sdpa
from mllama_gguf.quant.gpu import prefill, support
from support import diffusion, llama, noise_for, relative_error
from support.blocks import random_matrix
from support.flux import make_flux

pytestmark = pytest.mark.filterwarnings("ignore:This GPU has no bfloat16")
TURING, AMPERE = (7, 5), (8, 0)


class FusedAttention(TorchDispatchMode):
    """Gives the type of each call of a fused kernel, and how many query heads share a key head."""

    def __enter__(self):
        super().__enter__().calls = []
        return self.calls

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name().startswith("aten::_scaled_dot_product"):
            self.calls.append((args[0].dtype, args[0].shape[1] // args[1].shape[1]))
        return operator(*args, **kwargs or {})


@pytest.fixture
def pretend(device, monkeypatch):
    return lambda capability: monkeypatch.setattr(support, "capability", lambda _: capability)


@pytest.fixture
def assert_widens(pretend):
    """`run(dtype)` attends in float32 only on the old GPU, always fused, and with no more than the usual error."""

    @torch.no_grad()
    def check(run):
        pretend(AMPERE)
        exact = run(torch.float32)
        with FusedAttention() as narrow:
            usual = run(torch.bfloat16)
        pretend(TURING)
        with pytest.warns(UserWarning, match="attends in float32"), FusedAttention() as wide:
            got = run(torch.bfloat16)
        assert {dtype for dtype, _ in narrow} == {torch.bfloat16}
        assert wide == [(torch.float32, 1)] * len(narrow)
        assert got.dtype == usual.dtype
        assert relative_error(got, exact) < 2 * relative_error(usual, exact)

    return check


@pytest.fixture(scope="module")
def flux_file(tmp_path_factory):
    return diffusion.make("flux", tmp_path_factory.mktemp("flux"))


@pytest.fixture
def flux(flux_file, device):
    """Gives the model in a type, and its inputs."""

    def load(dtype):
        model = load_transformer(flux_file, config=flux_file.parent, device=device, dtype=dtype, kernels="torch")
        return model, {name: each.to(device) for name, each in diffusion.inputs("flux", dtype=dtype).items()}

    return load


def test_a_diffusers_model(assert_widens, flux):
    def run(dtype):
        model, given = flux(dtype)
        return model(**given).sample

    assert_widens(run)


def test_a_pipelines_vae(assert_widens, device, tmp_path):
    def run(dtype):
        options = {"base": tmp_path / "base", "device": device, "dtype": dtype, "kernels": "torch"}
        return load_pipeline(tmp_path / "flux.gguf", **options).vae.decode(latents.to(device, dtype)).sample

    make_flux(tmp_path)
    latents = torch.randn(1, 8, 4, 4)
    assert_widens(run)


@pytest.mark.parametrize("padding", [0, 3])
def test_a_transformers_model_with_grouped_heads(assert_widens, device, tmp_path, padding):
    def run(dtype):
        model = load_model(file, device=device, dtype=dtype, kernels="torch")[0]
        return model(ids, attention_mask=(ids >= padding).long()).logits[:, padding:]

    llama.make(file := tmp_path / "m.gguf", {"llama.context_length": 16})
    ids = torch.arange(16, device=device)[None]
    assert_widens(run)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_bias_and_the_other_arguments_are_kept(pretend, device, autocast):
    q, k, v = (torch.randn(2, heads, 16, 8, device=device).bfloat16() for heads in (4, 2, 2))
    bias = torch.randn(16, 16, device=device).bfloat16()
    repeated = (x.float().repeat_interleave(2, dim=1) for x in (k, v))
    want = F.scaled_dot_product_attention(q.float(), *repeated, bias.float(), scale=0.1).bfloat16()
    pretend(TURING)
    with torch.autocast(device.type, torch.bfloat16, autocast), sdpa.WideAttention():
        assert torch.equal(F.scaled_dot_product_attention(q, k, v, bias, 0.0, scale=0.1, enable_gqa=True), want)


@torch.no_grad()
@pytest.mark.parametrize(("capability", "dtype"), [(TURING, torch.float16), (AMPERE, torch.bfloat16)], ids=str)
def test_a_type_that_the_gpu_has_enters_no_mode(pretend, flux, capability, dtype):
    pretend(capability)
    model, given = flux(dtype)
    with mock.patch.object(sdpa.WideAttention, "__enter__") as entered, FusedAttention() as calls:
        model(**given)
    assert not entered.called
    assert calls == [(dtype, 1)] * 2


@torch.no_grad()
@pytest.mark.parametrize(("capability", "dtype"), [(TURING, torch.float32), (AMPERE, torch.bfloat16)], ids=str)
def test_it_compiles_without_a_break(pretend, flux, dynamo, capability, dtype):
    def backend(graph, _):
        calls = (node for node in graph.graph.nodes if node.target is F.scaled_dot_product_attention)
        dtypes.extend(node.meta["example_value"].dtype for node in calls)
        return graph

    pretend(capability)
    (model, given), dtypes = flux(torch.float32), []
    exact = model(**given).sample
    model, given = flux(torch.bfloat16)
    eager = model(**given).sample
    model.compile_repeated_blocks(backend=backend, fullgraph=True)
    assert relative_error(model(**given).sample, exact) < 2 * relative_error(eager, exact)
    assert dtypes == [dtype] * 2


@torch.no_grad()
def test_a_matrix_whose_blocks_cross_its_rows_compiles_in_an_attention_module(device, dynamo):
    def project(x):
        with sdpa.WideAttention():
            return layer(x)

    packed = random_matrix(Q.Q8_0, 4, 256)[0].to(device)
    layer, x = UnalignedLinear(packed, Q.Q8_0, None, "torch", torch.float32, 16), torch.randn(3, 16, device=device)
    assert torch.equal(torch.compile(project, backend="eager", fullgraph=True)(x), layer(x))


def test_mllamas_tower(assert_widens, load_for_gpu, device):
    def run(dtype):
        pipe = load_for_gpu(dtype=dtype)
        given = pipe.processor(text="<|image|>", images=noise_for(1, 2)).to(device)
        return pipe.model.v(*(given[name][0] for name in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")))

    assert_widens(run)


def test_mllamas_prefill(pretend, load_for_gpu):
    def run(capability, dtype):
        """The first logits, and the types that the layers attended in."""
        pretend(capability)
        seen, pipe = [], load_for_gpu(dtype=dtype)
        ask = functools.partial(pipe, "What is this?", noise_for(1, 2), max_new_tokens=1)
        with mock.patch.object(prefill, "_attention", wraps=prefill._attention) as attention:
            ask(logits_processor=[lambda _, scores: seen.append(scores.clone()) or scores])
        return seen[0], {each.dtype for call in attention.call_args_list for each in call.args[:3]}

    exact, _ = run(AMPERE, torch.float32)
    (usual, narrow), (got, wide) = run(AMPERE, torch.bfloat16), run(TURING, torch.bfloat16)
    assert (narrow, wide) == ({torch.bfloat16}, {torch.float32})
    assert relative_error(got, exact) < 2 * relative_error(usual, exact)


@pytest.mark.parametrize(
    ("capability", "dtype", "tokens"),
    [
        (TURING, torch.float16, 16),
        (TURING, torch.bfloat16, 16),
        (AMPERE, torch.float16, 64),
        (AMPERE, torch.bfloat16, 64),
        (AMPERE, torch.float32, 16),
    ],
    ids=str,
)
def test_a_fused_matmul_takes_fewer_tokens_without_tensor_cores(pretend, device, capability, dtype, tokens):
    pretend(capability)
    assert gpu.most_tokens(dtype, device) == tokens
