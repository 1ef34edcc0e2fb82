import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from mllama_gguf.engine.sampling import Sampler, fetch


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

    sampler = Sampler(temperature, top_p, top_k, min_p, penalty)
    weights, tokens = sampler.candidates(sampler.penalize(logits, [*history, 1000]))  # 1000 has no logit.
    torch.testing.assert_close(torch.zeros(1000).index_put((tokens,), weights / weights.sum()), want)


def test_draws_follow_the_distribution():
    sampler, odds = Sampler(1.0, 0.85, None, 0.0, 1.0), torch.tensor([0.1, 0.6, 0.3])
    draws = torch.tensor([sampler(odds.log(), [], None) for _ in range(2000)])
    torch.testing.assert_close(draws.bincount() / 2000, torch.tensor([0, 2 / 3, 1 / 3]), rtol=0, atol=0.03)


@pytest.mark.parametrize(("temperature", "top_p"), [(0, 1), (1e-50, 1), (5, 0)])
def test_the_limits_are_greedy(temperature, top_p):
    assert Sampler(temperature, top_p, None, 0, 1)(torch.tensor([1.0, 30.0, 29.0]), [], None) == 1


def test_a_seed_draws_what_multinomial_does():
    sampler, logits = Sampler(1.0, 1.0, None, 0.0, 1.0), torch.randn(500)
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    want = [int(torch.multinomial(logits.softmax(0), 1, generator=theirs)) for _ in range(200)]
    assert fetch([sampler(logits, [], ours) for _ in range(200)]) == want


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_is_an_error_not_a_token(temperature, bad):
    with pytest.raises(FloatingPointError, match="not finite"):
        fetch([Sampler(temperature, 0.9, None, 0, 1)(torch.tensor([1.0, bad]), [], None)])
