"""Mochi has no graph break, but it places its tokens with `linspace`, which would fix the image's size."""

from typing import Any

import torch
from torch import Tensor

from mllama_gguf.diffusion.patches import expect_method
from mllama_gguf.packing.mixin import Mixin


class _AnySize(Mixin):
    serves_compiling = True

    def forward(self: Any, frequencies: Tensor, frames: int, height: int, width: int, **placement: Any) -> Any:
        """The cosines and sines. Rows and columns are centred, and scaled so that every image has the same area."""
        if not torch.compiler.is_compiling():
            return self.stock.forward(self, frequencies, frames, height, width, **placement)
        times, rows, columns = (torch.arange(size, device=placement.get("device")) for size in (frames, height, width))
        scale = (self.target_area / ((rows[-1] + 1) * (columns[-1] + 1))).sqrt()
        places = torch.meshgrid(
            times.float(), *((each - each[-1] / 2) * scale for each in (rows, columns)), indexing="ij"
        )
        angles = (torch.stack(places, dim=-1).view(-1, 3, 1, 1) * frequencies.float()).sum(1)
        return angles.cos(), angles.sin()


def check(model: Any) -> None:
    expect_method(type(model.rope), "forward", "pos_frequencies", "num_frames", "height", "width", "device", "dtype")


def remove_breaks(model: Any) -> None:
    _AnySize.mix_into(model.rope)
