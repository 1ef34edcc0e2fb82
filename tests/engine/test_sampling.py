import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from mllama_gguf.engine.logits import candidates, penalized
from mllama_gguf.engine.params import SamplingParams
from mllama_gguf.engine.sampling import draw, sample
from support.engine import request


@given(
    st.sampled_from([0.3, 1.0, 2.0]),
    st.sampled_from([0.1, 0.9, 1.0]),
    st.sampled_from([None, 1, 40, 5000]),
    st.sampled_from([0.0, 0.1]),
    st.sampled_from([0.8, 1.0, 1.5]),
)
def test_the_distribution_equals_transformers(temperature, top_p, top_k, min_p, penalty):
    logits, history = torch.randn(1000, generator=torch.Generator().manual_seed(0)) * 2, [*range(0, 1000, 3), 3]
    chain = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or 1000),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    want = chain(torch.tensor([history]), logits[None].clone())[0].softmax(-1)

    params = SamplingParams(1, temperature, top_p, top_k, min_p, penalty)
    weights, tokens = candidates(penalized(logits, params, history, [1000]), params)  # 1000 has no logit.
    torch.testing.assert_close(torch.zeros(1000).index_put((tokens,), weights / weights.sum()), want)


def test_draws_follow_the_distribution():
    params, odds = SamplingParams(temperature=1, top_p=0.85), torch.tensor([0.1, 0.6, 0.3])
    draws = torch.tensor([draw(odds.log(), params, None) for _ in range(2000)])
    torch.testing.assert_close(draws.bincount() / 2000, torch.tensor([0, 2 / 3, 1 / 3]), rtol=0, atol=0.03)


@pytest.mark.parametrize(("temperature", "top_p"), [(0, 1), (1e-50, 1), (5, 0)])
def test_the_limits_are_greedy(temperature, top_p):
    assert draw(torch.tensor([1.0, 30.0, 29.0]), SamplingParams(1, temperature, top_p), None) == 1


def test_a_seed_draws_what_multinomial_does():
    params, logits = SamplingParams(temperature=1, top_p=1), torch.randn(500)
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    want = [int(torch.multinomial(logits.softmax(0), 1, generator=theirs)) for _ in range(200)]
    assert [int(draw(logits, params, ours)) for _ in range(200)] == want


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_is_an_error_not_a_token(demo, temperature, bad):
    asking = request(demo, "Hi", temperature=temperature)
    wrong, unsampled, right = sample(torch.tensor([[1.0, bad], [bad, 1.0], [1.0, 99.0]]), [asking, None, asking])
    assert (type(wrong), type(unsampled), right.token) == (FloatingPointError, FloatingPointError, 1)


def test_a_window_counts_the_latest_tokens():
    logits, params = torch.randn(9), SamplingParams(repetition_penalty=1.5, frequency_penalty=0.25, penalty_window=4)
    want = transformers.RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[3, 4, 5]]), logits[None])[0]
    want -= 0.25 * torch.tensor([3, 4, 5, 5]).bincount(minlength=9)
    assert torch.equal(penalized(logits, params, [1, 2, 3], [4, 5, 5]), want)
