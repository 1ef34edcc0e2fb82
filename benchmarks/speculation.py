"""Time speculative decoding against plain decoding of the same model, and check that the tokens are the same.

    python benchmarks/speculation.py MODEL.gguf [--draft SMALL.gguf] [--llama-server PROGRAM]

It needs trained weights, such as SmolLM2-1.7B-Instruct and SmolLM2-135M-Instruct in Q8_0. The sides take turns on each
prompt, and a rate is all of a workload's tokens after the first over their time. The engine's constants were tuned
on other prompts. The draft model and llama.cpp are timed only on chat. --llama-flags sets up llama.cpp's speculation.
"""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

import servers
from harness import Rows, Samples, alternate, at_least, equal, main
from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.bench import setting
from mllama_gguf.pipeline import client_of

PLAIN, LOOKUP, DRAFT, THEIR_PLAIN, THEIR_DRAFT = "plain", "lookup", "draft", "llama.cpp", "llama.cpp, draft"
TARGETS = {("chat", LOOKUP): 0.97, ("chat", DRAFT): 1.3, ("edit", LOOKUP): 1.6, ("json", LOOKUP): 1.6}

NOTICE = (
    "The town library will close on Friday for repairs to its roof. Books that are due that day may be returned on "
    "Monday without a fine. The reading group will meet in the school hall instead, at the usual time of six o'clock. "
    "Visitors who need a computer can use those at the community centre on Mill Street."
)
REPORT = (
    "Last week our team finish the migration of the billing database. It take longer then we planned, because two of "
    "the old tables had no primary key. No customer data was lost, and the invoices for March was sent on time. Next "
    "week we will removes the old servers and update the documentation."
)
CODE = """def load_scores(path):
    scores = {}
    with open(path) as f:
        for line in f:
            name, value = line.strip().split(",")
            scores[name] = float(value)
    return scores"""


def record(**types: Any) -> dict[str, Any]:
    properties = {name: {"type": kind} if isinstance(kind, str) else kind for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types), "additionalProperties": False}


def listed(item: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": item, "maxItems": 4}


class Case(NamedTuple):
    prompt: str
    schema: dict[str, Any] | None = None


WORKLOADS = {
    "chat": [
        Case("Why is the sky blue?"),
        Case("Write a Python function that checks whether a number is prime."),
        Case("Suggest a plan for a weekend in Lisbon."),
        Case("Write a poem about the first snow."),
        Case("A train goes 150 km in 2.5 hours. How far does it go in 4 hours? Show your steps."),
        Case("My friend forgot my birthday and I feel hurt. What should I say to her?"),
    ],
    "edit": [
        Case(f"Correct the mistakes in this text:\n\n{REPORT}"),
        Case(f"Add a docstring to this function:\n\n{CODE}"),
        Case(f"Repeat this notice, with Thursday in place of Friday:\n\n{NOTICE}"),
        Case(f"Quote the two sentences that say where people should go instead:\n\n{NOTICE}"),
    ],
    "json": [
        Case(
            "Extract as JSON: Maria Keller, 41, is a structural engineer at Northgate Bridges in Rotterdam. Write to "
            "her at maria.keller@example.com.",
            record(full_name="string", age="integer", job_title="string", employer="string", email_address="string"),
        ),
        Case(
            "List this order as JSON: 2 desk lamps at 35 dollars, 1 office chair at 120 dollars, and 5 notebooks at 3 "
            "dollars.",
            record(order_items=listed(record(product_name="string", quantity="integer", unit_price="number"))),
        ),
        Case(
            "Name three planets as JSON, with their number of moons and whether they have rings.",
            record(planets=listed(record(name="string", number_of_moons="integer", has_rings="boolean"))),
        ),
        Case(
            f"Describe this notice as JSON:\n\n{NOTICE}",
            record(place="string", closed_on="string", reason="string", summary="string"),
        ),
    ],
}


def ours(pipe: MllamaPipeline, case: Case, tokens: int, temperature: float) -> dict:
    options = {"temperature": temperature, "max_new_tokens": tokens, "json_schema": case.schema}
    result = pipe(case.prompt, generator=torch.Generator().manual_seed(0), **options)
    stats = result.stats
    seconds = (stats.new_tokens - 1) / stats.tokens_per_second if stats.new_tokens > 1 else 0
    counts = {"drafted": stats.drafted_tokens, "accepted": stats.accepted_tokens}
    return {"seconds": seconds, **counts, "tokens": result.sequences[0]}


def theirs(server: servers.Server, pipe: MllamaPipeline, case: Case, tokens: int, temperature: float) -> dict:
    """llama.cpp gets our token ids, and samples with our defaults."""
    (prompt,) = client_of(pipe).prompts(case.prompt, None)
    sampling = {"temperature": temperature, "top_p": 0.9, "top_k": 0, "min_p": 0, "seed": 0}
    reply = server.post("/completion", prompt=prompt.ids, n_predict=tokens, return_tokens=True, **sampling)
    timings = reply["timings"]
    counts = {"drafted": timings.get("draft_n", 0), "accepted": timings.get("draft_n_accepted", 0)}
    return {"seconds": timings["predicted_ms"] / 1000, **counts, "tokens": reply["tokens"]}


def compare(workload: str, runs: dict[str, Samples]) -> Rows:
    """Each side against the same program's plain decoding."""
    rates = {side: sum(len(run["tokens"]) - 1 for run in own) / sum(own.field("seconds")) for side, own in runs.items()}
    for side, own in runs.items():
        plain, drafted = THEIR_PLAIN if side in (THEIR_PLAIN, THEIR_DRAFT) else PLAIN, sum(own.field("drafted"))
        same = sum(run["tokens"] == other["tokens"] for run, other in zip(own, runs[plain], strict=True))
        races_llama_cpp = side == DRAFT and THEIR_DRAFT in rates
        yield {
            "Workload": workload,
            "Drafter": side,
            "Tokens/s": rates[side],
            "Over plain": at_least(rates[side] / rates[plain], TARGETS.get((workload, side))),
            "Over llama.cpp's draft": at_least(rates[side] / rates[THEIR_DRAFT], 1) if races_llama_cpp else None,
            "Accepted": f"{sum(own.field('accepted')) / drafted:.0%}" if drafted else None,
            "Same answers": equal(same, len(own)) if side in (LOOKUP, DRAFT) else same,
        }


def speculation(
    model: Path,
    *,
    draft: Path | None = None,
    llama_server: Path | None = None,
    llama_flags: str = "",
    only: Sequence[Literal[*WORKLOADS]] = tuple(WORKLOADS),
    prompts: int | None = None,
    tokens: int = 64,
    temperature: float = 0,
) -> Rows:
    if llama_server and not draft:
        raise SystemExit("--llama-server needs --draft.")
    drafters = {PLAIN: False, LOOKUP: "lookup"} | ({DRAFT: draft} if draft else {})
    pipes = {side: MllamaPipeline.from_single_file(model, device="cpu", draft=each) for side, each in drafters.items()}
    for pipe in pipes.values():
        pipe.set_progress_bar_config(disable=True)
    yield setting(pipes[PLAIN])

    sides = {side: partial(ours, pipe) for side, pipe in pipes.items()}
    with ExitStack() as stack:
        if llama_server and "chat" in only:
            drafting = ["--spec-type", "draft-simple", "--model-draft", draft, *shlex.split(llama_flags)]
            for side, flags in (THEIR_PLAIN, []), (THEIR_DRAFT, drafting):
                server = stack.enter_context(servers.llama_server(llama_server, model, torch.get_num_threads(), *flags))
                sides[side] = partial(theirs, server, pipes[PLAIN])
        for ask in sides.values():  # It reads the weights.
            ask(Case("Count to ten."), 8, 0)
        for workload in only:
            names = sides if workload == "chat" else (PLAIN, LOOKUP)
            asking = {side: partial(sides[side], tokens=tokens, temperature=temperature) for side in names}
            yield from compare(workload, alternate(asking, WORKLOADS[workload][:prompts]))


if __name__ == "__main__":
    raise SystemExit(main(speculation))
