"""What the engine does so that a GPU does not wait for the host."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from mllama_gguf.engine.graphs import DecodeGraphs
from mllama_gguf.engine.runner import ModelRunner
from mllama_gguf.engine.staleness import CHANGED, ModelWatch
from mllama_gguf.mllama.tiling import image_inputs
from mllama_gguf.processing.prompt import TiledImage
from support import noise_for, relative_error
from support.engine import finish, solo, start, step, work_of

IMAGE = noise_for(1, 2)
LONG = {"max_new_tokens": 16, "logit_bias": {70: 100}}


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


@contextmanager
def order_of_work():
    """Gathers "replay" for each graph that is launched, and "poll" and "sums" for the checks of the model."""
    order, real = [], DecodeGraphs.replay

    def replay(*args):
        if (logits := real(*args)) is not None:
            order.append("replay")
        return logits

    def noting(name, method):
        return lambda *args, **kwargs: order.append(name) or method(*args, **kwargs)

    checks = {"changed": noting("poll", ModelWatch.changed), "seems_written": noting("sums", ModelWatch.seems_written)}
    with mock.patch.object(DecodeGraphs, "replay", replay), mock.patch.multiple(ModelWatch, **checks):
        yield order


def replaying(pipe, *, stream=True):
    """A request whose next step is launched ahead."""
    request = start(pipe, "<|image|>One", IMAGE, **LONG)
    request.call.max_unread = 99 if stream else None
    while len(request.answer.tokens) < 3:
        step(pipe)
    return request


@pytest.mark.parametrize("stream", [False, True])
def test_the_model_is_polled_while_the_graph_runs(pipe, load_for_gpu, stream):
    want = solo(pipe, "<|image|>One", IMAGE, **LONG)
    request = replaying(pipe := load_for_gpu(), stream=stream)
    with order_of_work() as order:
        step(pipe, 3)
    assert order == (["sums"] * stream + ["replay", "poll"]) * 3
    finish(pipe, request)
    assert relative_error(torch.stack(request.seen).cpu(), torch.stack(want.seen)) < 5e-5


def test_a_step_that_was_launched_for_other_rows_is_not_used(pipe, load_for_gpu):
    def launch(runner, *args, real=ModelRunner.launch_ahead):
        real(runner, *args)
        pipe._engine.abort([first])

    want = solo(pipe, "Two", **LONG)
    first, second = replaying(pipe := load_for_gpu()), start(pipe, "Two", **LONG)
    while len(second.answer.tokens) < 3:
        step(pipe)
    with mock.patch.object(ModelRunner, "launch_ahead", launch):
        finish(pipe, second)
    assert first.call.aborted.is_set()
    assert relative_error(torch.stack(second.seen).cpu(), torch.stack(want.seen)) < 5e-5


CHANGES = {
    "in place": lambda model: model.blk[0].ffn_up.weight.zero_(),
    "module": lambda model: setattr(model, "output_norm", copy.deepcopy(model.output_norm)),
    "hook": lambda model: model.blk[0].register_forward_hook(lambda *_: None),
    "through .data": lambda model: model.output_norm.weight.data.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_gives_no_token(load_for_gpu, change):
    request = replaying(pipe := load_for_gpu())
    CHANGES[change](pipe.model)
    with order_of_work() as order:
        step(pipe)
    assert ("replay" in order) == (change != "through .data")
    assert (str(request.error), len(request.answer.tokens)) == (CHANGED, 3)


def test_no_graph_is_replayed_after_a_weight_is_freed(load_for_gpu):
    pipe = load_for_gpu()
    # On a CPU, the stand-in for a graph keeps alive what it reads, and the checksums whatever is contiguous.
    weight = pipe.model.blk[0].unread = torch.nn.Parameter(torch.zeros(2, 3, device=pipe.device).T, False)
    request = replaying(pipe)
    weight.data = weight.data.clone()
    with order_of_work() as order:
        step(pipe)
    assert (order, str(request.error)) == (["poll"], CHANGED)


def test_fresh_images_share_one_graph_and_the_last_two_stay_cached(load_for_gpu):
    pipe, images = load_for_gpu(), [noise_for(2, 2, seed) for seed in range(5)]
    for image in images:
        finish(pipe, start(pipe, "<|image|>One", image))
    with work_of(pipe) as work:
        for image in images[-2:]:
            finish(pipe, start(pipe, "<|image|>Two", image))
    assert "image" not in work
    assert len(load_for_gpu.graphs) == 1
