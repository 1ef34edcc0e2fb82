"""Z-Image's own graph break: its first call makes its rotary tables, in a way that dynamo cannot trace."""

from typing import Any

from mllama_gguf.diffusion.patches import expect_method


def check(model: Any) -> None:
    expect_method(type(model.rope_embedder), "__call__", "ids")


def remove_breaks(model: Any) -> None:
    rope = model.rope_embedder
    rope.freqs_cis = rope.precompute_freqs_cis(rope.axes_dims, rope.axes_lens, theta=rope.theta)
