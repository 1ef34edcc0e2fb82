import copy

import pytest
import torch
from gguf import GGMLQuantizationType as Q
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from mllama_gguf.quant import QuantEmbedding, QuantLinear, library
from support import relative_error
from support.blocks import random_matrix

each_kernels = pytest.mark.parametrize(("kernels", "limit"), [("torch", 1e-6), ("auto", 1e-2)])


@each_kernels
@pytest.mark.parametrize("qtype", [Q.F16, Q.BF16, Q.Q8_0, Q.Q4_K, Q.Q6_K], ids=lambda qtype: qtype.name)
def test_linear_eager_and_compiled(qtype, kernels, limit, dynamo):
    (packed, weight), bias = random_matrix(qtype, 2100, 512), torch.randn(2100)
    layer = QuantLinear(packed, qtype, bias, kernels)
    compiled = torch.compile(layer, fullgraph=True)
    for x in torch.randn(2, 1, 512), torch.randn(2, 50, 512):
        assert relative_error(layer(x), x @ weight.T + bias) < limit
        assert relative_error(compiled(x), layer(x)) < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_to_changes_the_compute_type_and_never_the_bytes(dtype):
    packed, weight = random_matrix(Q.Q6_K, 256, 256)
    model = copy.deepcopy(nn.Sequential(QuantEmbedding(packed, Q.Q6_K), QuantLinear(packed, Q.Q6_K))).to(dtype)
    assert isinstance(model[0], nn.Embedding)
    assert isinstance(model[1], nn.Linear)
    for parameter in model.parameters():
        assert type(parameter) is nn.Parameter
        assert torch.equal(parameter, packed)
    assert torch.equal(model[0](torch.tensor([[3, 1]])), weight[None, [3, 1]].to(dtype))
    assert model[1](torch.ones(256, dtype=dtype)).dtype == dtype


def test_without_the_library_it_warns_once_and_is_exact(monkeypatch):
    monkeypatch.setattr(library, "why_unavailable", lambda qtype: "they were not built")
    packed, weight = random_matrix(Q.Q4_K, 8, 256)
    with pytest.warns(UserWarning, match="slower.*not built") as caught:
        layers = [QuantLinear(packed, Q.Q4_K) for _ in range(3)]
    assert len(caught) == 1
    x = torch.randn(1, 256)
    assert relative_error(layers[0](x), x @ weight.T) < 1e-6


def test_the_portable_kernels_warn_once(monkeypatch):
    monkeypatch.setattr(library, "instruction_set", lambda: "portable")
    with pytest.warns(UserWarning, match="slower, portable") as caught:
        assert all(QuantLinear(random_matrix(Q.Q4_K, 8, 256)[0], Q.Q4_K).native for _ in range(2))
    assert len(caught) == 1


def test_bad_arguments_are_named():
    packed = random_matrix(Q.Q8_0, 4, 64)[0]
    with pytest.raises(ValueError, match="'fast'"):
        QuantLinear(packed, Q.Q8_0, kernels="fast")
    with pytest.raises(ValueError, match="bias"):
        QuantLinear(packed, Q.Q8_0, torch.zeros(3))
    with pytest.raises(ValueError, match="64 input features"):
        QuantLinear(packed, Q.Q8_0)(torch.zeros(1, 32))
    with pytest.raises(ValueError, match="bytes per row"):
        QuantEmbedding(packed[0], Q.Q8_0)


@pytest.mark.parametrize("tokens", [0, 1, 1100])
def test_16_bit_activations_give_the_float32_result_rounded(tokens):
    layer, x = (
        QuantLinear(random_matrix(Q.Q4_K, 5, 256)[0], Q.Q4_K),
        torch.randn(256, tokens, 1).bfloat16().permute(2, 1, 0),
    )
    assert torch.equal(layer(x), layer(x.float()).bfloat16())


def test_plain_slices_follow_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert (
            QuantLinear(random_matrix(Q.Q4_K, 2100, 512)[0], Q.Q4_K, kernels="torch")(torch.randn(2, 512)).dtype
            == torch.bfloat16
        )


@pytest.mark.parametrize("qtype", [Q.Q4_K, Q.F16], ids=lambda qtype: qtype.name)
def test_a_decoding_steps_short_way_is_the_operator_unless_something_watches(qtype):
    packed, x = random_matrix(qtype, 24, 256)[0], torch.randn(6, 1, 256)
    layer, want = QuantLinear(packed, qtype), torch.ops.mllama_gguf.linear(x, packed, qtype.value)
    assert torch.equal(layer(x), want)
    assert "mllama_gguf.linear" in make_fx(layer)(x).code
    assert layer(x.clone().requires_grad_()).requires_grad
    layer.weight.data = packed[:, :-2].contiguous()
    with pytest.raises(ValueError, match=r"uint8 rows of|rows hold"):
        layer(x)
