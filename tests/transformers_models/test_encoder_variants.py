"""A compiled text encoder keeps few variants as its prompts vary."""

import pytest
import torch

from mllama_gguf import load_text_encoder
from support import llama


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "qwen3", "llama"])
@torch.no_grad()
def test_prompts_of_any_length_and_number(made, family, tmp_path, dynamo):
    if family == "llama":
        llama.make(file := tmp_path / "llama.gguf")
    else:
        file = made(family)[0]
    encoder = load_text_encoder(file)[0]
    compiled = torch.compile(encoder, fullgraph=True, backend="eager")
    for batch, tokens in (1, 9), (1, 2), (2, 12), (1, 40), (3, 3), (2, 64), (4, 17), (1, 64), (5, 5), (2, 9):
        ids = torch.arange(batch * tokens).view(batch, tokens) % 60 + 3
        mask = (torch.arange(tokens) < tokens - torch.arange(batch)[:, None]).long()
        got, want = (
            each(ids, attention_mask=mask, output_hidden_states=True).hidden_states for each in (compiled, encoder)
        )
        torch.testing.assert_close(got, want)
    assert dynamo() == 3
