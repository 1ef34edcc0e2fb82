"""Drafts that do not depend on the clock, and a draft model for the tiny MLlamas."""

from unittest import mock

from mllama_gguf.engine.speculation.estimates import Guess, StepCosts
from mllama_gguf.engine.speculation.lookup import Lookup
from mllama_gguf.mllama.checkpoint import load_checkpoint
from support import tiny
from support.files import arrays, write

_RECORD = StepCosts.record


def row_costs(cost):
    """A patch under which a step with `n` drafted tokens seems to take `cost(n)` hours, and a draft model no time."""

    return mock.patch.object(
        StepCosts, "record", lambda costs, drafted, _: _RECORD(costs, drafted, 3600 * cost(drafted))
    )


def guessing(answers, wrong):
    """A patch under which lookup knows the `answers`, by `key(request)`, and errs where `wrong(index)` is true."""

    def guess(lookup, draft):
        answer, index = answers[key(lookup._request)], len(lookup._request.answer.tokens) + len(draft)
        return Guess(answer[index] ^ bool(wrong(index)), "known", 0.9) if index < len(answer) else None

    return mock.patch.object(Lookup, "guess", guess)


def key(request):
    return tuple(request.content)


def text_only_draft(out, change_tokens=lambda tokens: tokens, tensors=None):
    """The tiny F16 model's self-attention layers as a Llama, which like Llama 3.2 1B has no image token."""
    old, stored = load_checkpoint(tiny.F16).metadata.values, arrays(tiny.F16)
    vocabulary, kept = len(stored["output.weight"]), [0, 2, 4]
    keys = {name.replace("mllama.", "llama."): value for name, value in old.items() if "vision" not in name}
    keys |= {"general.architecture": "llama", "llama.block_count": 3, "llama.attention.cross_attention_layers": None}
    keys |= {f"tokenizer.ggml.{name}": old[f"tokenizer.ggml.{name}"][:vocabulary] for name in ("tokens", "token_type")}
    keys |= {"tokenizer.ggml.tokens": change_tokens(keys["tokenizer.ggml.tokens"]), "tokenizer.ggml.scores": None}
    own = {name: stored[name] for name in ("output.weight", "output_norm.weight", "rope_freqs.weight")}
    own["token_embd.weight"] = stored["token_embd.weight"][:vocabulary]
    for new, index in enumerate(kept):
        layer = f"blk.{index}."
        own |= {name.replace(layer, f"blk.{new}."): data for name, data in stored.items() if name.startswith(layer)}
    return write(out, keys, own | (tensors or {}))
