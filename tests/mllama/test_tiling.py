import dataclasses
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.cli import main
from mllama_gguf.engine.runner import ModelRunner
from mllama_gguf.mllama.checkpoint import load_checkpoint
from mllama_gguf.mllama.config import VisionConfig
from mllama_gguf.mllama.tiling import image_inputs, tile_image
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


@given(st.integers(1, 400), st.integers(1, 400), st.integers(1, 4))
def test_max_tiles_gives_a_smaller_models_tiles_under_this_ones_aspect_id(width, height, max_tiles):
    image, smaller = noise((width, height)), dataclasses.replace(CONFIG, max_tiles=max_tiles)
    got, want = tile_image(image, CONFIG, max_tiles), tile_image(image, smaller)
    assert torch.equal(got.tiles, want.tiles)
    assert CONFIG.grids[got.aspect_id - 1] == smaller.grids[want.aspect_id - 1]


@pytest.fixture
def tiles_seen():
    """The number of real tiles in each image that a model encodes."""
    seen, encode = [], ModelRunner.encode
    with mock.patch.object(
        ModelRunner, "encode", lambda runner, image: seen.append(len(image.pixels.tiles)) or encode(runner, image)
    ):
        yield seen


def test_max_tiles_reaches_the_pipeline_and_its_processor(load, tiles_seen):
    loaded = [
        MllamaPipeline.from_pretrained(tiny.DATA, gguf_file=tiny.F16.name, max_tiles=2, model=model)
        for model in (None, load().model)
    ]
    for pipe in load(max_tiles=2), *loaded:
        pipe("Hi", noise_for(4, 1), max_new_tokens=1)
        assert pipe.processor(text="<|image|>", images=noise_for(4, 1))["aspect_ratio_ids"].tolist() == [[5]]
    assert set(tiles_seen) == {2}


def test_max_tiles_reaches_the_commands(tmp_path, tiles_seen, capsys):
    noise_for(2, 2).save(image := tmp_path / "a.png")
    flags = "--max-tiles", "1", "--max-new-tokens", "1"
    assert main(["generate", "demo", "--prompt", "Hi", "--image", str(image), *flags]) == 0
    assert main(["caption", "demo", str(tmp_path), "--prompt", "Hi", *flags]) == 0
    assert set(tiles_seen) == {1}
    assert main(["bench", "demo", "--max-tiles", "1", "--tiles", "2"]) == 1
    assert "would be shrunk to fit max_tiles=1" in capsys.readouterr().err


@pytest.mark.parametrize("max_tiles", [0, -1, 1.5, "2", True], ids=repr)
def test_a_bad_max_tiles_is_refused_before_the_model_is_looked_for(load, max_tiles):
    with pytest.raises(ValueError, match="max_tiles must be a whole number, 1 or more"):
        load("absent.gguf", max_tiles=max_tiles)


def test_max_tiles_that_cannot_apply_is_refused(load, pipe):
    with pytest.raises(ValueError, match="max_tiles must be from 1 to this model's 4, got 5"):
        load(max_tiles=5)
    with pytest.raises(ValueError, match="max_tiles or a processor"):
        MllamaPipeline.from_pretrained(tiny.DATA, max_tiles=1, processor=pipe.processor)
