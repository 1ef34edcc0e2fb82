"""Ideogram 4.6's own graph break: given no reference image, it checks on the host that no token is marked as one."""

from typing import Any

from diffusers.models.transformers.transformer_ideogram4_6 import INPUT_IMAGE_LATENT_INDICATOR
from torch import Tensor

from mllama_gguf.diffusion.patches import expect_forward, replace_forward
from mllama_gguf.internals import assert_in_graph


def _forward(
    model: Any,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    position_ids: Tensor,
    segment_ids: Tensor | None,
    indicator: Tensor,
    reference_hidden_states: Tensor | None = None,
    attention_kwargs: dict[str, Any] | None = None,
    return_dict: bool = True,
) -> Any:
    """It is given a reference of one token, which it masks out."""
    if reference_hidden_states is None:
        unmarked = indicator != INPUT_IMAGE_LATENT_INDICATOR
        assert_in_graph(unmarked.all(), "indicator marks a reference image, but reference_hidden_states is None.")
        reference_hidden_states = hidden_states.new_zeros(indicator.shape[0], 1, model.ref_in_channels)
    inputs = hidden_states, timestep, encoder_hidden_states, position_ids, segment_ids, indicator
    return type(model).forward(
        model, *inputs, reference_hidden_states, attention_kwargs=attention_kwargs, return_dict=return_dict
    )


def check(model: Any) -> None:
    expect_forward(model, _forward)


def remove_breaks(model: Any) -> None:
    replace_forward(model, _forward, only_compiled=True)
