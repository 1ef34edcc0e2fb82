"""The backward pass of a packed matmul, against the dense matrix that `gguf` expands."""

import pytest
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf.quant import ExtraType, QuantLinear, backward, native
from support import relative_error
from support.blocks import random_matrix
from support.training import saved_bytes


@pytest.mark.parametrize("kernels", ["torch", "auto"])
@pytest.mark.parametrize("backend", [None, "aot_eager", "aot_eager_decomp_partition"])
@pytest.mark.parametrize("tokens", [3, 40])
def test_it_keeps_only_the_packed_bytes(kernels, backend, tokens, dynamo, monkeypatch):
    monkeypatch.setattr(backward, "_CPU_SLICE", 16 * 256)
    packed, weight = random_matrix(Q.Q4_K, 43, 256)
    layer, x = QuantLinear(packed, Q.Q4_K, torch.ones(43), kernels), torch.randn(1, tokens, 256, requires_grad=True)
    run, grad = torch.compile(layer, fullgraph=True, backend=backend) if backend else layer, torch.randn(1, tokens, 43)
    run(x).backward(grad)
    assert relative_error(x.grad, grad @ weight) < 1e-6
    assert saved_bytes(lambda: run(x)) == 0


@pytest.mark.parametrize(
    ("qtype", "rows", "length"),
    [
        (Q.F16, 1, 1),
        (Q.F16, 300, 75),
        (Q.Q4_K, 513, 256),
        (Q.Q1_0, 9, 384),
        (ExtraType.Q2_0, 9, 448),
        (ExtraType.F8_E4M3, 9, 75),
    ],
)
def test_on_each_build(each_build, qtype, rows, length):
    packed, weight = random_matrix(qtype, rows, length)
    for tokens in 0, 1, 7, 400:
        grad = torch.randn(tokens, rows)
        error = (native.input_gradient(grad, packed, qtype) - grad.double() @ weight.double()).abs()
        assert (error <= 1e-6 * (grad.abs() @ weight.abs())).all()


@pytest.mark.parametrize("kernels", ["torch", "auto"])
@pytest.mark.parametrize("qtype", ExtraType, ids=lambda qtype: qtype.name)
def test_a_type_that_gguf_does_not_list_trains_in_one_graph(qtype, kernels, dynamo):
    (packed, weight), x = random_matrix(qtype, 9, 64), torch.randn(3, 64, requires_grad=True)
    out = torch.compile(QuantLinear(packed, qtype, None, kernels), fullgraph=True, backend="aot_eager")(x)
    out.backward(grad := torch.randn(3, 9))
    assert relative_error(out.detach(), x.detach() @ weight.T) < {"torch": 1e-6, "auto": 1e-2}[kernels]
    assert relative_error(x.grad, grad @ weight) < 1e-6


@pytest.mark.parametrize("kernels", ["torch", "auto"])
def test_a_second_derivative(kernels):
    packed, weight = random_matrix(Q.F16, 8, 32)
    x, grad = torch.randn(2, 32, requires_grad=True), torch.randn(2, 8, requires_grad=True)
    (first,) = torch.autograd.grad(QuantLinear(packed, Q.F16, None, kernels)(x), x, grad, create_graph=True)
    first.sum().backward()
    assert relative_error(grad.grad, weight.sum(1).expand(2, -1)) < 1e-6


def test_function_transforms():
    packed, weight = random_matrix(Q.Q8_0, 8, 32)
    jacobian = torch.func.jacrev(QuantLinear(packed, Q.Q8_0, None, "torch"))(torch.randn(32))
    assert relative_error(jacobian, weight) < 1e-6
