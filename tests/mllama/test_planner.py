"""Each layer's back end, and the image's encoding in steps."""

import pytest
import torch

from mllama_gguf.pipeline import client_of
from support import noise_for, tiny
from support.plans import steps_of


def test_self_attention_layers_in_a_row_are_one_call_and_a_hook_takes_only_its_layer_out(load):
    model, x = load().model, torch.zeros(1, 1, 64)
    assert steps_of(model, x, with_images=False) == [("cpu", [0, 2, 4])]
    assert steps_of(model, x) == [("cpu", [index]) for index in range(5)]
    model.blk[2].ffn_up.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="module by module"):
        assert steps_of(model, x, with_images=False) == [("cpu", [0]), ("modules", [2]), ("cpu", [4])]


@pytest.mark.parametrize("options", [{}, {"vision_precision": "full"}, {"kernels": "torch"}], ids=str)
@pytest.mark.parametrize("grid", [(1, 1), (2, 2)])
def test_an_encoding_in_steps_equals_forwards(load, options, grid):
    def encode():
        steps, encoding = 0, pipe.model.encode_image(pipe.model, image, torch.device("cpu"))
        try:
            while True:
                next(encoding)
                steps += 1
        except StopIteration as finished:
            return steps, finished.value

    pipe, calls = load(tiny.Q4_K_M, **options), []
    image = client_of(pipe).prompter.tiled(noise_for(*grid))
    with torch.no_grad():
        steps, got = encode()
        with pipe.model.register_forward_hook(lambda *_: calls.append(None)):
            hooked_steps, want = encode()
    assert steps > len(pipe.model.v.blk)
    assert (hooked_steps, len(calls)) == (0, 1)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
