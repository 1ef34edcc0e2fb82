"""Generates through an export's files and through the eager model, and compares every step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mllama_gguf.export.driver import Steps
from mllama_gguf.mllama.client import Client
from mllama_gguf.processing.prompt import Prompt

# Of the logits' relative error. The fast kernels round activations to 8 bits, which turns a difference in the last
# bit into a whole step now and then.
LIMITS = {"torch": 1e-3, "auto": 5e-2}


@dataclass(frozen=True)
class Comparison:
    error: float  # The norm of the difference, over the norm of the eager logits.
    largest: float
    wanted: int
    got: int
    lead: float  # Of `wanted` over `got` in the eager logits, over their root mean square.

    @classmethod
    def of(cls, got: Tensor, want: Tensor) -> "Comparison":
        difference, tokens = got - want, (int(want.argmax()), int(got.argmax()))
        lead = (want[tokens[0]] - want[tokens[1]]) / want.square().mean().sqrt()
        return cls(float(difference.norm() / want.norm()), float(difference.abs().max()), *tokens, float(lead))

    def verdict(self, limit: float) -> str:
        if not math.isfinite(self.error):
            return "NOT FINITE"
        if self.error > limit or self.lead > limit:
            return "MISMATCH"
        return "same" if self.wanted == self.got else "tie"


def eager_logits(client: Client, prompts: Sequence[Prompt], steps: int) -> Tensor:
    """`[steps, prompts, vocabulary]` of greedy answers from the engine, which owes nothing to the programs."""
    seen = []

    def record(_: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores[0])
        return scores

    options = {"temperature": 0, "repetition_penalty": 1, "stop": None, "logits_processor": [record]}
    for prompt in prompts:
        client.complete(client.requests([prompt], options, max_new_tokens=steps, ignore_eos=True))
    return torch.stack(seen).unflatten(0, (len(prompts), steps)).transpose(0, 1)


def compare(exported: Steps, eager: Tensor, stop_ids: frozenset[int], limit: float) -> None:
    """Print a line for each step of each answer, and raise at the first step that is wrong.

    Both sides are fed the eager model's tokens, so that a tie cannot send them different ways.
    """
    logits = next(exported)
    print("step  prompt  relative error  largest error   eager  export", flush=True)
    running, seen = set(range(len(logits))), []
    for step, wanted in enumerate(eager, start=1):
        rows, faults = list(map(Comparison.of, logits, wanted)), []
        for row in sorted(running):
            each, verdict = rows[row], rows[row].verdict(limit)
            figures = f"{each.error:14.1e}  {each.largest:13.1e}  {each.wanted:6}  {each.got:6}"
            print(f"{step:4}  {row + 1:6}  {figures}  {verdict}", flush=True)
            seen.append(each)
            if verdict not in ("same", "tie"):
                faults.append(f"prompt {row + 1} has a logit error of {each.error:.1e}")
        if faults:
            raise ValueError(f"The export is wrong: at step {step}, {faults[0]}, and the limit is {limit:.0e}.")
        running -= {row for row in running if rows[row].wanted in stop_ids}
        if not running or step == len(eager):
            break
        logits = exported.send([each.wanted for each in rows])
    agreeing, worst = sum(each.wanted == each.got for each in seen), max(each.error for each in seen)
    print(f"Verified: {agreeing} of {len(seen)} tokens agree, and the worst error is {worst:.1e} (limit {limit:.0e}).")
