import dataclasses

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from mllama_gguf.loaders import load_checkpoint
from mllama_gguf.model import VisionConfig
from mllama_gguf.processing.tiling import image_inputs, tile_image
from support import noise, noise_for, tiny
from toy.reference import image_processor

CONFIG = VisionConfig.read(load_checkpoint(tiny.F16))


@given(st.integers(4, 1500), st.integers(4, 1500), st.sampled_from([56, 448, 560]))
@example(560, 560, 560)
@example(561, 560, 560)
@example(1120, 1120, 560)
@example(2000, 4, 56)
def test_equals_transformers(width, height, tile_size):
    config, image = dataclasses.replace(CONFIG, tile_size=tile_size), noise((width, height))
    got = image_inputs([[tile_image(image, config)]], config)
    want = image_processor(tile_size)([[image]], return_tensors="pt")
    tiles = min(int(want["aspect_ratio_mask"].sum()) + 1, 4)
    assert torch.equal(got["aspect_ratio_ids"], want["aspect_ratio_ids"])
    assert torch.equal(got["aspect_ratio_mask"], want["aspect_ratio_mask"][:, :, :tiles])
    torch.testing.assert_close(got["pixel_values"], want["pixel_values"][:, :, :tiles], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("size", "aspect_id"), [((1, 1), 1), ((5000, 1), 4), ((1, 5000), 8)])
def test_very_thin_images_keep_a_line_of_pixels(size, aspect_id):
    tiled = tile_image(noise(size), CONFIG)
    assert tiled.aspect_id == aspect_id
    assert tiled.tiles[0, :, 0, 0].all()


def test_a_batch_has_the_tiles_that_its_largest_image_needs(pipe):
    inputs = pipe.processor(text=["<|image|><|image|>", "a"], images=[[noise_for(1, 1), noise_for(2, 1)], None])
    assert all(tensor.is_meta for tensor in inputs.to("meta").values())
    assert inputs["pixel_values"].shape == (2, 2, 3, 3, 56, 56)
    assert inputs["aspect_ratio_ids"].tolist() == [[1, 5], [0, 0]]
    assert inputs["attention_mask"].tolist() == [[1, 1, 1], [0, 1, 1]]
    assert inputs["cross_attention_mask"].sum(-1).tolist() == [[[0, 0], [1, 0], [1, 2]], [[0, 0]] * 3]
