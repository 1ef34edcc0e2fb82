"""Training and `generate` on the GPU's path, against the plain one on the CPU."""

import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf.quant import QuantLinear, backward
from support import relative_error, tiny
from support.blocks import random_matrix
from support.training import adapted, gradients, labelled, saved_bytes


@pytest.mark.parametrize("tokens", [2, 20])
def test_a_layer_keeps_only_its_packed_bytes(device, tokens, monkeypatch):
    monkeypatch.setattr(backward, "_CPU_SLICE", 8 * 256)
    monkeypatch.setattr(backward, "_ACCELERATOR_SLICE", 8 * 256)
    (packed, weight), grad = random_matrix(Q.Q4_K, 11, 256), torch.randn(tokens, 11)
    x, layer = torch.randn(tokens, 256, device=device, requires_grad=True), QuantLinear(packed.to(device), Q.Q4_K)
    layer.native = False
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x).backward(grad.to(device))
    assert relative_error(x.grad.cpu(), grad @ weight) < 1e-5
    assert sum(event.name == "mllama_gguf::triton_expand" for event in profile.events()) == 2
    assert saved_bytes(lambda: layer(x)) == 0


def test_gradients_and_what_is_kept_for_them(load, load_for_gpu, device):
    settings = {"target_modules": ["q_proj", "v_proj", "fc1", "down_proj"]}
    plain = load(tiny.Q4_K_M, kernels="torch")
    reference, inputs = adapted(plain.model, **settings), labelled(plain.processor)
    want, kept = gradients(reference, inputs), saved_bytes(lambda: reference(**inputs))

    kernels = "auto" if device.type == "cuda" else "torch"  # Triton's interpreter would take minutes.
    model, inputs = adapted(load_for_gpu(tiny.Q4_K_M, kernels=kernels).model, **settings), inputs.to(device)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(reference))
    assert saved_bytes(lambda: model(**inputs)) < 1.5 * kept  # Attention's kernels differ in what they keep.
    model.gradient_checkpointing_enable()
    loss, got = gradients(model, inputs)
    assert relative_error(loss.cpu(), want[0]) < 1e-5
    assert max(relative_error(got[name].cpu(), gradient) for name, gradient in want[1].items()) < 1e-4


def test_graphs_see_each_optimizer_step(load, load_for_gpu, device):
    def run(pipe, device):
        torch.manual_seed(0)
        model, inputs = adapted(pipe.model), labelled(pipe.processor).to(device)
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1, fused=True)
        prompts, steps = {name: each for name, each in inputs.items() if name != "labels"}, []
        for _ in range(2):
            options = {"do_sample": False, "max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
            steps += model.generate(**prompts, **options).logits
            gradients(model, inputs)
            optimizer.step()
        return torch.stack(steps).cpu()

    want = run(load(kernels="torch"), "cpu")
    assert relative_error(run(load_for_gpu(), device), want) < 1e-4 < 0.1 < relative_error(want[:3], want[3:])
    assert load_for_gpu.graphs
