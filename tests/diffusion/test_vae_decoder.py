"""The decoder that `load_pipeline` speeds up, against diffusers' own in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from mllama_gguf import load_pipeline
from mllama_gguf.diffusion.vae import latent_channels
from mllama_gguf.diffusion.vae_decoder import speed_up_decoder
from support import relative_error, vaes

TOLERANCE = 1e-5


def pair(name):
    stock = vaes.dense(name)
    speed_up_decoder(ours := copy.deepcopy(stock))
    return ours, stock


def latents(vae, frames=1):
    """A batch of two, with odd and unequal sides."""
    shape = 2, latent_channels(vae.config), *[frames] * ("z_dim" in vae.config), 5, 7
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def decode(vae, given):
    return vae.decode(given.to(vae.dtype)).sample


@torch.no_grad()
def wasteful_calls(vae):
    """Of the two that repeat pixels and convolve frames of zeros, those that decoding an image makes."""
    called = set()

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.add(func)
            return func(*args, **kwargs or {})

    with Recorder():
        vae.decoder(latents(vae))
    return called & {F.interpolate, F.conv3d}


@pytest.mark.parametrize(
    ("name", "frames"), [*((name, 1) for name in vaes.VAES), ("qwen", 2), ("wan2.1", 4), ("wan2.2", 4)]
)
def test_it_gives_diffusers_image_to_rounding(name, frames):
    ours, stock = pair(name)
    image = decode(ours, given := latents(ours, frames))
    assert image.is_contiguous()
    assert relative_error(image, decode(stock.double(), given)) < TOLERANCE


@pytest.mark.parametrize("name", ["flux", "qwen"])
def test_it_decodes_in_tiles(name):
    ours, stock = pair(name)
    for vae in ours, stock:
        vae.enable_tiling(*[32, 32, 24, 24] * (name == "qwen"))
        vae.tile_latent_min_size, vae.tile_sample_min_size = 4, 8  # Flux's.
    assert relative_error(decode(ours, latents(ours)), decode(stock.double(), latents(ours))) < TOLERANCE


@pytest.mark.parametrize("name", ["flux", "flux2", "qwen", "wan2.1"])
def test_it_leaves_out_repeated_pixels_and_frames_of_zeros(name):
    ours, stock = pair(name)
    assert wasteful_calls(stock)
    assert not wasteful_calls(ours)


@torch.no_grad()
def test_a_group_norm_is_accurate_over_many_pixels_with_a_large_mean():
    ours, stock = (vae.decoder.conv_norm_out for vae in pair("flux"))
    x = (torch.randn(1, 32, 256, 256) + 30).contiguous(memory_format=torch.channels_last)
    assert relative_error(ours(x), stock.double()(x.double())) < TOLERANCE


@torch.enable_grad()
def test_other_types_and_gradients_take_diffusers_way():
    vaes_of_both = pair("flux")
    inputs = [latents(vae).requires_grad_() for vae in vaes_of_both]
    for vae, given in zip(vaes_of_both, inputs, strict=True):
        vae.decode(given).sample.square().sum().backward()
    assert torch.equal(*(given.grad for given in inputs))
    assert torch.equal(*(decode(vae.bfloat16(), latents(vae)) for vae in vaes_of_both))


@pytest.mark.parametrize(
    "change",
    [
        lambda conv: setattr(conv, "padding_mode", "circular"),
        lambda conv: conv.register_forward_hook(lambda module, inputs, output: output.flip(-1)),
        lambda conv: setattr(conv, "forward", torch.sin),
    ],
    ids=["circular", "hook", "forward"],
)
def test_an_upsamplers_convolution_that_was_changed_is_still_called(change):
    ours, stock = pair("flux")
    for vae in ours, stock:
        change(vae.decoder.up_blocks[0].upsamplers[0].conv)
    assert relative_error(decode(ours, latents(ours)), decode(stock.double(), latents(ours))) < TOLERANCE


@pytest.mark.parametrize("name", ["flux", "qwen"])
def test_it_compiles_with_no_break(name, dynamo):
    ours, stock = pair(name)
    ours.decode = torch.compile(ours.decode, fullgraph=True, backend="aot_eager")
    assert relative_error(decode(ours, latents(ours)), decode(stock.double(), latents(ours))) < TOLERANCE
    assert dynamo() == 1


@pytest.mark.parametrize("name", ["flux", "qwen"])
def test_it_compiles_with_no_break_where_it_takes_diffusers_way(name, dynamo):
    ours, stock = (vae.double() for vae in pair(name))
    ours.decode = torch.compile(ours.decode, fullgraph=True, backend="eager")
    assert torch.equal(decode(ours, latents(ours)), decode(stock, latents(ours)))
    assert dynamo() == 1


def test_load_pipeline_speeds_up_what_it_loads_and_leaves_what_it_is_given(loose, tmp_path):
    files = loose("klein")
    (pipe := files.load()).save_pretrained(tmp_path)
    assert not wasteful_calls(pipe.vae)
    assert not wasteful_calls(load_pipeline(tmp_path).vae)
    assert wasteful_calls(files.load(vae=files.twin.vae).vae)
