"""Speculative decoding: guess an answer's next tokens, and compute their logits in the same pass as its latest.

Nothing is sampled ahead. The logits after each drafted token wait in a `Lookahead`, and a later step whose token
turns out to be the drafted one takes them, in place of running the model. So the sampler, its random numbers, the
logits processors and the stop strings see exactly the steps of plain decoding.
"""
