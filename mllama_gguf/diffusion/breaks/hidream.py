"""HiDream's own graph breaks: it routes tokens in NumPy, and reshapes its output by a tensor's values."""

from typing import Any, NamedTuple

import torch
from diffusers.models.transformers import transformer_hidream_image as stock
from torch import Tensor, nn

from mllama_gguf.diffusion.patches import expect_method, incompatible
from mllama_gguf.internals import new_unbacked_size, repeated_blocks, set_repeated_blocks
from mllama_gguf.packing.hooks import InstanceMethod

_MIXTURE = "MOEFeedForwardSwiGLU"
_BLOCKS = ["HiDreamImageTransformerBlock", "HiDreamImageSingleTransformerBlock"]


@torch.library.custom_op("mllama_gguf::route", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def route(choices: Tensor, experts: int) -> list[Tensor]:
    """For each expert, the places in the flat `choices` that name it.

    As one operator, it compiles with no graph break. On a GPU it waits once for the counts.
    """
    counts = (choices[:, None] == torch.arange(experts, device=choices.device)).sum(0)
    return [places.clone() for places in choices.argsort(stable=True).split(counts.tolist())]


@route.register_fake
def _(choices: Tensor, experts: int) -> list[Tensor]:
    return [choices.new_empty(new_unbacked_size()) for _ in range(experts)]


@torch.no_grad()
def _moe_infer(mixture: Any, x: Tensor, flat_expert_indices: Tensor, flat_expert_weights: Tensor) -> Tensor:
    """Each expert is called as a module, on its own tokens alone, so adapters and offload hooks apply."""
    out = torch.zeros_like(x)
    for expert, places in zip(mixture.experts, route(flat_expert_indices, len(mixture.experts)), strict=True):
        tokens = places // mixture.num_activated_experts
        out.index_add_(0, tokens, expert(x[tokens]).mul_(flat_expert_weights[places]).to(out.dtype))
    return out


class _Grid(NamedTuple):
    """The patches of every image in a batch. A list with an entry for each would fix the batch's size."""

    rows: int
    columns: int


def _patchify(model: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor | None, _Grid, Tensor]:
    """diffusers' own, with the sizes as numbers."""
    patches, masks, _, ids = type(model).patchify(model, hidden_states)
    size = model.config.patch_size
    return patches, masks, _Grid(hidden_states.shape[2] // size, hidden_states.shape[3] // size), ids


def _unpatchify(model: Any, x: Tensor, img_sizes: Any, is_training: bool) -> Tensor:
    if not isinstance(img_sizes, _Grid) or (is_training and not model.config.force_inference_output):
        return type(model).unpatchify(model, x, img_sizes, is_training)
    (rows, columns), size = img_sizes, model.config.patch_size
    patches = x[:, : rows * columns].reshape(x.shape[0], rows, columns, size, size, -1)
    return patches.permute(0, 5, 1, 3, 2, 4).reshape(x.shape[0], -1, rows * size, columns * size)


def check(model: nn.Module) -> None:
    """Raise unless the methods that we replace do what ours do."""
    for name in _MIXTURE, *_BLOCKS:
        if not hasattr(stock, name):
            raise incompatible(f"it has no {name}")
    mixture_class = getattr(stock, _MIXTURE)
    expect_method(mixture_class, "moe_infer", "x", "flat_expert_indices", "flat_expert_weights")
    expect_method(type(model), "patchify", "hidden_states")
    expect_method(type(model), "unpatchify", "x", "img_sizes", "is_training")
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
            _compare_routing(mixture_class(8, 8, 4, 2).float().eval())
            _compare_patches(model)
    except Exception as error:  # Code that we do not know can fail in any way.
        raise incompatible(f"its HiDream routes tokens or cuts patches in another way ({error})") from error


def _compare_routing(mixture: Any) -> None:
    x = torch.randn(2, 9, 8, dtype=torch.float32)
    want = mixture(x)
    mixture.moe_infer = InstanceMethod(_moe_infer, mixture)
    torch.testing.assert_close(mixture(x), want, rtol=1e-2, atol=1e-3, msg="the experts' outputs differ")


def _compare_patches(model: Any) -> None:
    size = model.config.patch_size
    patches, _, grid, _ = _patchify(model, torch.randn(2, 3, size, 2 * size))
    want = type(model).unpatchify(model, patches, [tuple(grid)] * 2, False)
    torch.testing.assert_close(_unpatchify(model, patches, grid, False), want, msg="the patches differ")


def remove_breaks(model: Any) -> None:
    model.patchify, model.unpatchify = InstanceMethod(_patchify, model), InstanceMethod(_unpatchify, model)
    set_repeated_blocks(model, repeated_blocks(model) or list(_BLOCKS))
    for module in model.modules():
        if isinstance(module, getattr(stock, _MIXTURE)):
            module.moe_infer = InstanceMethod(_moe_infer, module)
