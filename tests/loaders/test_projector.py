import shutil

import numpy as np
import pytest
import torch

from mllama_gguf import GGUFError, MllamaModel
from mllama_gguf.apps.cli import main
from support import logits, noise_for, tiny
from support.files import projector_half, rewrite
from support.system import needs_links

WIDER = {"mm.0.weight": np.zeros((128, 192), np.float16)}
CLOSED = {"mm.0.weight": np.zeros((64, 192), np.float16)}


@pytest.fixture
def text(halves, tmp_path):
    return shutil.copy(halves[0], tmp_path / "Tiny-Vision.Q4_K_M.gguf")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["Tiny-Vision-mmproj.f16.gguf", "mmproj-model-f16.gguf", "MMPROJ.GGUF"])
def test_it_is_found_beside_the_model(load, text, halves, tiny_logits, name):
    shutil.copy(halves[1], text.with_name(name))
    text.with_name(f"._{name}").write_bytes(b"macOS's companion")
    assert torch.equal(logits(load(text)), tiny_logits)


@needs_links
def test_it_is_found_beside_the_target_of_a_link(load, text, halves, tiny_logits, tmp_path_factory):
    shutil.copy(halves[1], text.parent)
    (link := tmp_path_factory.mktemp("links") / "model").symlink_to(text)
    assert torch.equal(logits(load(link)), tiny_logits)


def test_one_that_is_given_comes_first(load, text, halves, tiny_logits):
    projector_half(tiny.F16, text.with_name("Tiny-Vision-mmproj.f16.gguf"), tensors=CLOSED)
    assert torch.equal(logits(load(text, projector=str(halves[1]))), tiny_logits)
    assert MllamaModel.from_single_file(text, projector=halves[1], device="cpu").mm.weight.any()


@pytest.mark.filterwarnings("error::UserWarning")
def test_among_several_the_models_own_in_f16_is_taken(load, text, halves, tiny_logits):
    for name in "A-mmproj.f16.gguf", "Tiny-Vision-2-mmproj.f16.gguf", "Tiny-Vision-mmproj.Q8_0.gguf":
        projector_half(tiny.F16, text.with_name(name), tensors=CLOSED)
    shutil.copy(halves[1], text.with_name("mmproj-tiny-vision-F16.gguf"))
    assert torch.equal(logits(load(text)), tiny_logits)


def test_a_guess_among_several_is_announced(load, text, halves, tiny_logits):
    projector_half(tiny.F16, text.with_name("A-mmproj.gguf"), tensors=CLOSED)
    shutil.copy(halves[1], text.with_name("Tiny-mmproj.gguf"))
    with pytest.warns(UserWarning, match="Using Tiny-mmproj.gguf"):
        assert torch.equal(logits(load(text)), tiny_logits)


def test_without_one_text_works_and_an_image_names_the_file(load, text):
    projector_half(tiny.F16, text.with_name("llava-mmproj.gguf"), {"general.architecture": "clip"})
    pipe, options = load(text), {"temperature": 0, "max_new_tokens": 5}
    assert pipe("Hello", **options).sequences == load()("Hello", **options).sequences
    message = r"Vision-Instruct-mmproj\.f16\.gguf.*Passed over .*llava-mmproj\.gguf.*'clip'"
    with pytest.raises(GGUFError, match=message):
        pipe("Hello", noise_for(1, 1))
    with pytest.raises(GGUFError, match=message):
        logits(pipe)
    with pytest.raises(ValueError, match="without a vision tower"):
        pipe.model(**load().processor(text="<|image|>", images=noise_for(1, 1)))


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({}, WIDER, "for another model: it gives a width of 128"),
        ({"mllama.vision.block_count": None}, {}, "block_count is missing"),
        ({}, {"v.blk.1.ln2.bias": None}, "v.blk.1.ln2.bias is missing"),
        ({}, {"v.blk.1.ffn_down.bias": np.zeros(3, np.float32)}, "v.blk.1.ffn_down.bias has the shape"),
        ({}, {"output.weight": np.zeros(3, np.float32)}, "output.weight has no place in a projector"),
    ],
)
def test_an_unfit_one_is_named_with_the_cause(load, text, keys, tensors, message, given):
    path = projector_half(tiny.F16, text.with_name("Tiny-Vision-mmproj.gguf"), keys, tensors)
    with pytest.raises(GGUFError, match=f"Tiny-Vision-mmproj.gguf: .*{message}"):
        load(text, projector=path if given else None)


def test_another_architecture_stops_only_images_unless_it_is_given(load, text):
    path = projector_half(tiny.F16, text.with_name("Tiny-Vision-mmproj.gguf"), {"general.architecture": "clip"})
    pipe = load(text)
    with pytest.raises(GGUFError, match="no projector for MLlama"):
        logits(pipe)
    with pytest.raises(GGUFError, match=r"mmproj\.gguf: this is no projector for MLlama, but for 'clip'"):
        load(text, projector=path)


def test_ways_round_a_damaged_one(load, text, halves, tiny_logits):
    text.with_name("Tiny-Vision-mmproj.f16.gguf").write_bytes(b"version https://git-lfs")
    shutil.copy(halves[1], text.with_name("Other-mmproj.gguf"))
    with pytest.raises(GGUFError, match=r"Git LFS.*projector=False"):
        load(text)
    assert main(["generate", str(text), "--no-projector", "--prompt", "Hi", "--max-new-tokens", "1"]) == 0
    with pytest.raises(GGUFError, match="loaded without its projector"):
        logits(load(text, projector=False))
    shutil.copy(halves[1], text.with_name("Tiny-Vision-mmproj.f32.gguf"))
    with pytest.warns(UserWarning, match="Using Tiny-Vision-mmproj.f32.gguf"):
        assert torch.equal(logits(load(text)), tiny_logits)


def test_files_in_the_wrong_role(load, halves, tmp_path):
    with pytest.raises(GGUFError, match="this is a projector"):
        load(halves[1])
    with pytest.raises(GGUFError, match="only the text file"):
        load(tiny.F16, projector=halves[1])
    with pytest.raises(GGUFError, match="no place in a projector"):
        load(halves[0], projector=rewrite(tiny.F16, tmp_path / "whole"))
    with pytest.raises(FileNotFoundError, match="absent"):
        load(halves[0], projector="absent.gguf")
