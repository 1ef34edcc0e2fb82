"""Chroma has no graph break, but it embeds its guidance from a list of zeros, which would fix the batch's size."""

from typing import Any

import torch
from torch import Tensor

from mllama_gguf.diffusion.patches import expect_method
from mllama_gguf.packing.mixin import Mixin


class _AnyBatch(Mixin):
    serves_compiling = True

    def forward(self: Any, timestep: Tensor) -> Tensor:
        """`[batch, modulations, features]`: those of the timestep, of no guidance, and of the modulation's number."""
        if not torch.compiler.is_compiling():
            return self.stock.forward(self, timestep)
        own = torch.cat([self.time_proj(timestep), self.guidance_proj(torch.zeros_like(timestep))], dim=1)
        numbers = self.mod_proj.to(own.device).expand(own.shape[0], -1, -1)
        return torch.cat([own[:, None].expand(-1, numbers.shape[1], -1), numbers], dim=-1).to(timestep.dtype)


def check(model: Any) -> None:
    expect_method(type(model.time_text_embed), "forward", "timestep")


def remove_breaks(model: Any) -> None:
    _AnyBatch.mix_into(model.time_text_embed)
