"""Traces the CUDA path on fake tensors. `test_kernels.py` runs this with Triton's interpreter off.

A fake tensor has a device and no values, so mixing up two devices is an error here, and so is reading one on the host.
"""

from unittest import mock

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Q
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from mllama_gguf import make_compilable
from mllama_gguf.dynamo import mark_dynamic
from mllama_gguf.engine import sampling
from mllama_gguf.engine.graphs import DecodeGraphs
from mllama_gguf.engine.image_cache import CachedImage
from mllama_gguf.engine.inputs import Row
from mllama_gguf.engine.pool import Budget, KVPool
from mllama_gguf.engine.runner import ModelRunner
from mllama_gguf.engine.sampling import scores_of
from mllama_gguf.engine.scheduler import Chunk
from mllama_gguf.mllama.backends.regions import REUSES_REGIONS
from mllama_gguf.quant import QuantLinear
from mllama_gguf.quant.gpu import support
from mllama_gguf.quant.layers import use_precision
from support import diffusion, noise_for, tiny
from support.blocks import random_matrix
from support.engine import request
from support.plans import image_graphs

# torch's CPU builds cannot index even a fake CUDA tensor. Any device but the CPU takes the same path.
DEVICE = torch.device("cuda:0" if torch.version.cuda else "meta")


def made_then_moved(data, dtype=None, device="cpu"):
    return torch.as_tensor(data, dtype=dtype).to(device)


def uncaptured(graphs, arrays, caches, model, step):
    return step([mark_dynamic(torch.from_numpy(array).to(DEVICE), 0, 1) for array in arrays])


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(support, "_why_no_driver", lambda: None)
    monkeypatch.setattr(support, "capability", lambda _: support.AMPERE)
    monkeypatch.setattr(support, "DEVICE_TYPES", (DEVICE.type,))
    monkeypatch.setattr(DecodeGraphs, "run", uncaptured)
    if DEVICE.type == "meta":  # Made there at once, a constant would not be fake.
        monkeypatch.setattr(torch, "tensor", made_then_moved)
    with torch.no_grad():
        yield


def move(model):
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=DEVICE)
            setattr(module, name, torch.nn.Parameter(fake, False) if name in module._parameters else fake)
    return model


def recorder(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph


def calls(graph, name):
    return [node for node in graph.graph.nodes if node.op == "call_function" and name in str(node.target)]


def assert_all_on_the_device(graph):
    values = (node.meta.get("example_value") for node in graph.graph.nodes if node.target is not torch.as_tensor)
    assert {value.device for value in values if isinstance(value, torch.Tensor)} == {DEVICE}


def test_the_whole_model(load, dynamo, monkeypatch):
    monkeypatch.setattr(sampling, "uniform", lambda count, _: mock.Mock(tolist=lambda: [0.5]))  # It is the host's.
    pipe, graphs = load(tiny.Q4_K_M, dtype=torch.bfloat16), []
    shaping = [
        {"min_p": 0.05, "repetition_penalty": 1.1},
        {"temperature": 0, "logit_bias": {3: 1}, "presence_penalty": 1},
    ]
    requests = [
        request(pipe, "<|image|>Hello", noise_for(1, 2), **shaping[0]),
        request(pipe, "<|image|>" + "long " * 70, noise_for(2, 2), **shaping[1]),
        request(pipe, "<|image|>Hi", noise_for(1, 1), top_k=5),
    ]
    for each in requests:
        image = each.prompt.images[0]
        each.images = {0: CachedImage(b"", image, np.arange(1, 1 + 17 * len(image.tiles)))}
    with FakeTensorMode(allow_non_fake_inputs=True):
        runner = ModelRunner(torch.compile(move(pipe.model), fullgraph=True, backend=recorder(graphs)), DEVICE)
        text = KVPool(runner.network.text_layout(DEVICE), Budget(0, 0), growth=1)
        for each in requests:
            while (layers := runner.encode(each.images[0])) is None:
                pass
            images = KVPool(layers, Budget(0, 0), growth=1)
            images.reserve(100, lambda: False)
            for _ in range(3):
                slots = text.reserve(each.pending, lambda: False)
                logits = runner.forward([Chunk(each, range(len(each.slots), each.length))], [slots], text, images)
                text.take(slots)
                each.slots += slots
                each.answer.add(7)
            assert sampling.draw_batch(scores_of(logits[0][:1], each), [(each.params, None)]).device == DEVICE
        for rows in 2, 7, 20:
            runner.run([Row([7], [each.length - 2], each.slots, each)] * rows, text, images)

    *parts, prefill, decode, batched = graphs
    assert len(parts) == image_graphs(pipe.model)
    assert all(calls(part, "triton_") for part in parts[:2] + parts[3:])  # The third only looks up a table of floats.
    layers = len(pipe.model.blk)
    assert len(calls(prefill, "prefill_attention")) == layers
    # Five matrices a layer, self-attention's keys and values, and the output.
    assert len(calls(prefill, "triton_linear")) == 5 * layers + 2 * len(text.layers) + 1
    assert (
        len(calls(decode, "triton_")) == len(calls(batched, "triton_")) == 7 * layers + 3
    )  # Attention is two kernels.

    # A CUDA graph holds nothing from the host, and writes only to inputs whose addresses are promised.
    assert_all_on_the_device(decode)
    written = {pool for node in calls(decode, "triton_qkv") for pool in node.args[-2:]}
    assert len(written) == 2 * len(text.layers)
    assert all(node.meta["tensor_dict"]["_dynamo_static_input_type"] == "unguarded" for node in written)

    # What the flash kernel asks of attention.
    assert not calls(prefill, "scaled_dot_product_attention") + calls(decode, "scaled_dot_product_attention")
    attentions = [node for part in parts for node in calls(part, "scaled_dot_product_attention")]
    assert len(attentions) == 1  # All the vision layers share its graph.
    for node in attentions:
        q, k, v = (argument.meta["example_value"] for argument in node.args)
        assert (q.shape, q.dtype, q.shape[3] % 8, list(node.kwargs)) == (k.shape, torch.bfloat16, 0, ["scale"])
        assert q.stride(3) == k.stride(3) == v.stride(3) == 1


@pytest.mark.parametrize("qtype", [Q.Q4_K, Q.F16, Q.IQ3_S], ids=lambda qtype: qtype.name)
def test_a_layer_down_to_what_inductor_gets(qtype, dynamo):
    layer, graphs = QuantLinear(random_matrix(qtype, 70, 512)[0], qtype, torch.zeros(70)), []
    with FakeTensorMode(allow_non_fake_inputs=True):
        compiled = torch.compile(move(layer), fullgraph=True, backend=aot_autograd(fw_compiler=recorder(graphs)))
        for shape in (1, 1), (3, 1), (50, 1), (1, 5), (1, 300):
            x = torch.empty(*shape, 512, dtype=torch.bfloat16, device=DEVICE)
            torch._dynamo.maybe_mark_dynamic(x, (0, 1))
            assert compiled(x).shape == (*shape, 70)
    assert len(graphs) == 3  # One token, a batch of steps, a prompt.
    for graph in graphs:
        assert len(calls(graph, "triton_")) == (qtype in support.TYPES)


def test_a_layer_with_int8_is_one_graph_for_any_number_of_tokens(dynamo):
    layer, graphs = QuantLinear(random_matrix(Q.Q4_K, 128, 512)[0], Q.Q4_K, torch.zeros(128)), []
    use_precision(layer, "auto")
    least = layer.int8_tokens
    with FakeTensorMode(allow_non_fake_inputs=True):
        compiled = torch.compile(move(layer), fullgraph=True, backend=aot_autograd(fw_compiler=recorder(graphs)))
        for tokens in 2, 65, least - 1, least, 5000:
            x = mark_dynamic(torch.empty(1, tokens, 512, dtype=torch.bfloat16, device=DEVICE), 1)
            assert compiled(x).shape == (1, tokens, 128)
    (graph,) = graphs
    (node,) = calls(graph, "")  # The bias too is the operator's.
    assert (node.target, node.args[-1]) == (torch.ops.mllama_gguf.triton_linear.default, least)


@pytest.mark.skipif(not REUSES_REGIONS, reason="this torch gets a flat graph")
def test_regions_hold_the_triton_kernels(load, dynamo, monkeypatch):
    model, graphs = load(tiny.F16, dtype=torch.bfloat16).model, []
    lower = aot_autograd(fw_compiler=recorder(graphs))
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: lower(graph, inputs))
    with FakeTensorMode(allow_non_fake_inputs=True):
        torch.compile(move(model), fullgraph=True)(torch.empty(1, 5, dtype=torch.long, device=DEVICE))
    (graph,) = graphs
    assert len(calls(graph, "invoke_subgraph")) == 6
    assert [len(calls(region, "triton_")) for region in graph.children()] == [3, 4]


def test_a_codebook_is_not_copied_from_the_host(dynamo):
    layer, graphs = QuantLinear(random_matrix(Q.IQ3_S, 70, 512)[0], Q.IQ3_S), []
    with FakeTensorMode(allow_non_fake_inputs=True):
        torch.compile(move(layer), fullgraph=True, backend=recorder(graphs))(torch.empty(1, 512, device=DEVICE))
    assert_all_on_the_device(*graphs)


def test_hidream(tmp_path, dynamo):
    model, given = (
        make_compilable(diffusion.load("hidream", diffusion.make("hidream", tmp_path))),
        diffusion.inputs("hidream", 3),
    )
    graphs = []
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        given = {name: torch.empty_like(tensor, device=DEVICE) for name, tensor in given.items()}
        assert torch.compile(move(model), backend=recorder(graphs))(**given).sample.shape == (3, 4, 8, 8)
    (graph,) = graphs
    assert len(calls(graph, "mllama_gguf.route")) == 2
    assert calls(graph, "triton_linear")
