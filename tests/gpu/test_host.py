"""What the engine does so that a GPU does not wait for the host."""

from unittest import mock

import torch

from mllama_gguf.engine.runner import ModelRunner
from mllama_gguf.mllama.tiling import image_inputs
from mllama_gguf.processing.prompt import TiledImage
from support import noise_for
from support.engine import start, step

IMAGE = noise_for(1, 2)


def test_pixels_have_the_same_bits_on_any_device(pipe, device):
    config = pipe.model.tower.config
    tiles = torch.arange(2 * 3 * config.tile_size**2).byte().view(2, 3, config.tile_size, -1)
    got, want = (image_inputs([[TiledImage(tiles, 2)]], config, each) for each in (device, None))
    assert {each.device for each in got.values()} == {device}
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)


def test_an_encoding_pauses_only_for_other_calls(load_for_gpu):
    pipe = load_for_gpu()
    alone = start(pipe, "<|image|>One", IMAGE)
    step(pipe, 2)
    assert len(alone.answer.tokens) == 1
    second = start(pipe, "<|image|>Two", noise_for(1, 1))
    step(pipe, 2)
    assert second.images[0].encoding is not None


def test_an_abort_stops_an_encoding_after_a_layer(load_for_gpu):
    def encode(runner, image, real=ModelRunner.encode):
        pipe._engine.abort([request])
        return real(runner, image)

    request = start(pipe := load_for_gpu(), "<|image|>One", IMAGE)
    with mock.patch.object(ModelRunner, "encode", autospec=True, side_effect=encode) as layers:
        step(pipe)
    assert layers.call_count == 1
