"""The published models' other sizes."""

import copy
import sys

import pytest
import torch

import make_full_size
from support import noise, relative_error, tiny
from support.files import rewrite
from toy.reference import clear_empty_tiles, corrected_model, image_processor


@torch.no_grad()
def test_tiles_of_448_pixels(load, tmp_path, oracles, monkeypatch):
    config = copy.deepcopy(tiny.CONFIGS[tiny.F16])
    config["vision_config"]["image_size"] = 448
    oracle = corrected_model(config).eval()
    state, shapes = oracles[tiny.F16].state_dict(), {name: p.shape for name, p in oracle.state_dict().items()}
    oracle.load_state_dict({n: w if w.shape == shapes[n] else torch.randn(shapes[n]) * 0.3 for n, w in state.items()})
    clear_empty_tiles(oracle)
    places = oracle.model.vision_model.gated_positional_embedding
    tensors = {"v.position_embd.weight": places.embedding, "v.tile_position_embd.weight": places.tile_embedding.weight}
    tensors = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    pipe = load(rewrite(tiny.F16, tmp_path / "m", {"mllama.vision.image_size": 448}, tensors), kernels="torch")

    monkeypatch.setattr(tiny, "image_processor", lambda: image_processor(448))
    text, image = "<|begin_of_text|><|image|>Hello", noise((500, 300))  # At 560 pixels this is one tile.
    inputs = pipe.processor(text=text, images=image)
    assert inputs["pixel_values"].shape == (1, 1, 3, 3, 448, 448)
    assert relative_error(pipe.model(**inputs).logits, tiny.oracle_logits(oracle, text, [image])) < 2e-5


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_the_90b_loads_though_larger_than_memory(load, tmp_path):
    make_full_size.write(path := tmp_path / "90b.gguf", make_full_size.SIZES["90b"], hollow=True)
    try:
        model = load(path).model
        assert (len(model.blk), len(model.text_config.cross_layers), model.text_config.heads) == (100, 20, 64)
        assert sum(parameter.nbytes for parameter in model.parameters()) == pytest.approx(path.stat().st_size, 1e-3)
        assert path.stat().st_size > 50e9
        # The matrices are zeros, so a layer adds nothing.
        x = torch.randn(1, 1, 8192)
        rotation, visible = torch.ones(1, 1, 2, 64, 2), torch.ones(1, 1, 1, dtype=torch.bool)
        assert torch.equal(model.blk[99](x, torch.zeros(1, 1).long(), rotation, visible, None), x)
    finally:
        path.unlink()
