"""The vision tower in float16, with weights that take its activations past that type's largest value."""

import pytest
import torch

from support import logits_of_each_step, noise_for, relative_error, tiny
from support.files import arrays, rewrite

ASKED = "What is this?", noise_for(1, 2)
LOUD = {"v.blk.0.ffn_up.weight": 1e3, "v.blk.0.ffn_down.weight": 3e2, "v.blk.0.ffn_down.bias": 3e4}
QUIET = {"mm.0.weight": 1e-2}  # The projector's output is a cache's input, and so stays in float16.


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    stored = arrays(tiny.F16)
    scaled = {name: stored[name] * factor for name, factor in (LOUD | QUIET).items()}
    return rewrite(tiny.F16, tmp_path_factory.mktemp("loud") / "tiny.gguf", tensors=scaled)


def results(pipe):
    """The tower's last output, its taps, the projector's output, and the logits."""
    given = pipe.processor(text="<|image|>", images=ASKED[1]).to(pipe.model.device)
    images = {name: given[name] for name in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")}
    tower = pipe.model.v(*(each[0] for each in images.values()))
    parts = *tower.tensor_split([pipe.model.v.config.width], -1), pipe.model(**images).image_features
    return [each.float().cpu() for each in (*parts, logits_of_each_step(pipe, *ASKED))]


@pytest.fixture(scope="module")
def check(load, file):
    want = results(load(file, kernels="torch"))
    assert want[1].abs().max() > 4 * torch.finfo(torch.float16).max

    def check(pipe, limit=1e-2):
        for got, expected in zip(results(pipe), want, strict=True):
            assert relative_error(got, expected) < limit

    return check


def test_on_a_gpu(check, load_for_gpu, file):
    check(load_for_gpu(file, dtype=torch.float16, kernels="auto" if torch.cuda.is_available() else "torch"))


def test_offloaded(check, load_for_gpu, file):
    check(
        load_for_gpu(
            file,
            dtype=torch.float16,
            device_map={"": 0 if torch.cuda.is_available() else "cpu", "v": "disk", "mm": "disk"},
        )
    )


@pytest.mark.parametrize(("precision", "limit"), [("full", 1e-2), ("auto", 5e-2)])
def test_on_the_cpu_kernels_after_a_cast(check, load, file, precision, limit):
    check(load(file, vision_precision=precision).to(torch.float16), limit)


def test_a_hook_on_the_projector_sees_only_the_images_tokens(load):
    shapes = []
    for dtype in torch.float32, torch.float16:
        pipe = load(dtype=dtype, kernels="torch")
        pipe.model.mm.register_forward_hook(lambda _, given, out: shapes.append(out.shape))
        pipe(*ASKED, max_new_tokens=1)
    assert shapes[0] == shapes[1]
