"""The sampler that takes a whole batch at once."""

from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from mllama_gguf.engine import sampling
from mllama_gguf.engine.params import SamplingParams
from mllama_gguf.engine.sampling import sample
from mllama_gguf.errors import InputError
from support.engine import request

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@given(
    st.sampled_from([0.3, 1.0, 2.0]),
    st.sampled_from([0.1, 0.9, 1.0]),
    st.sampled_from([None, 1, 10, 5000]),
    st.sampled_from([0.0, 0.1]),
)
def test_the_distribution_equals_transformers(temperature, top_p, top_k, min_p):
    """Evenly spaced numbers in place of random ones give each token its share, to within one of them."""
    logits, count = torch.randn(60, generator=seeded(0)).index_fill(0, torch.tensor([3, 59]), -torch.inf), 400
    chain = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 60),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    want = transformers.LogitsProcessorList(chain)(None, logits[None].clone())[0].softmax(-1)
    settings = [(SamplingParams(1, temperature, top_p, top_k, min_p), None)] * count
    with mock.patch.object(sampling, "uniform", return_value=torch.linspace(0, 1 - 2**-24, count)):
        shares = sampling.draw_batch(logits.to(DEVICE).expand(count, -1), settings).bincount(minlength=60).cpu() / count
    torch.testing.assert_close(shares, want, rtol=0, atol=1.5 / count)
    assert not shares[want == 0].any()


@pytest.mark.parametrize(("temperature", "top_p", "token"), [(0, 1, 1), (1e-50, 0.5, 1), (5, 0, 1), (1e300, 0.1, 1)])
def test_the_limits(temperature, top_p, token):
    logits = torch.tensor([[1.0, 30.0, 30.0, -torch.inf]] * 2, device=DEVICE)
    settings = [(SamplingParams(1, temperature, top_p), None), (SamplingParams(1, 1), None)]
    assert sampling.draw_batch(logits, settings)[0] == token


def test_a_seeded_row_draws_the_same_in_any_batch():
    logits, params = torch.randn(20, 300, device=DEVICE), [SamplingParams(1, row % 3, 0.95) for row in range(20)]
    generators = [[torch.Generator(DEVICE if row % 2 else "cpu").manual_seed(row) for row in range(20)] for _ in "ab"]
    together = sampling.draw_batch(logits, list(zip(params, generators[0], strict=True)))
    alone = [sampling.draw_batch(row[None], [own]) for row, *own in zip(logits, params, generators[1], strict=True)]
    assert together.tolist() == torch.cat(alone).tolist() != logits.argmax(-1).tolist()


def test_a_mixed_batch_waits_once(load_for_gpu):
    pipe = load_for_gpu()
    options = [
        {"logprobs": 3, "logit_bias": {5: 100}},
        {"temperature": 0, "repetition_penalty": 1.2, "logprobs": 0},
        {"json_schema": {"type": "object"}},
        {"logits_processor": [lambda _, scores: scores - torch.inf]},
        {"logits_processor": [lambda *_: 1 / 0]},
        {"logprobs": 2},
    ]
    requests, logits = [request(pipe, "Hi", **each) for each in options], torch.randn(7, 264, device=DEVICE)
    logits[5, 9], logits[1, 200], waits = torch.nan, 50, []

    class Waits(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("tolist", "item", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"):
                waits.append(args[0].numel())
            return function(*args, **kwargs or {})

    with mock.patch.object(sampling, "uniform", return_value=mock.Mock(tolist=lambda: [0.5])), Waits():
        biased, greedy, guided, *errors, unsampled = sample(logits, [*requests, None])
    assert len(waits) == 1
    assert (biased.token, greedy.token, unsampled) == (5, 200, None)
    assert requests[2].answer.tokenizer.spelling(guided.token) == b"{"
    assert list(map(type, errors)) == [InputError, ZeroDivisionError, FloatingPointError]
    want = logits[0].log_softmax(0)
    assert (biased.logprobs.logprob, greedy.logprobs.top) == (want[5].item(), [])
    assert biased.logprobs.top == list(zip(*(each.tolist() for each in reversed(want.topk(3))), strict=True))
