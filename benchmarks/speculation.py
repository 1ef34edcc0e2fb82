"""Time speculative decoding against plain decoding of the same model, and check that the tokens are the same.

    python benchmarks/speculation.py MODEL.gguf [--draft SMALL.gguf] [--llama-server PROGRAM]

It needs trained weights, such as SmolLM2-1.7B-Instruct and SmolLM2-135M-Instruct in Q8_0. The sides take turns on each
prompt, and a rate is all of a workload's tokens after the first over their time. The engine's constants were tuned
on other prompts. It exits with 1 on a missed target or a different answer.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.bench import setting
from mllama_gguf.pipeline import client_of
from rivals import llama_server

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


class Run(NamedTuple):
    tokens: list[int]
    seconds: float  # After the first token.
    drafted: int
    accepted: int


def ours(pipe: MllamaPipeline, case: Case, args: argparse.Namespace) -> Run:
    options = {"temperature": args.temperature, "max_new_tokens": args.tokens, "json_schema": case.schema}
    result = pipe(case.prompt, generator=torch.Generator().manual_seed(0), **options)
    stats = result.stats
    seconds = (stats.new_tokens - 1) / stats.tokens_per_second if stats.new_tokens > 1 else 0
    return Run(result.sequences[0], seconds, stats.drafted_tokens, stats.accepted_tokens)


def theirs(server: llama_server.Server, pipe: MllamaPipeline, case: Case, args: argparse.Namespace) -> Run:
    (prompt,) = client_of(pipe).prompts(case.prompt, None)
    reply = server.complete(prompt.ids, args.tokens, args.temperature)
    timings = reply["timings"]
    counts = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
    return Run(reply["tokens"], timings["predicted_ms"] / 1000, *counts)


def report(workload: str, runs: dict[str, list[Run]]) -> bool:
    """Print a line for each side. Returns whether all met their targets."""
    rates = {
        side: sum(len(run.tokens) - 1 for run in own) / sum(run.seconds for run in own) for side, own in runs.items()
    }
    met = True
    for side, own in runs.items():
        base = THEIR_PLAIN if side.startswith(THEIR_PLAIN) else PLAIN
        line, holds = f"{workload:5} {side:17} {rates[side]:6.2f} tokens/s", True
        if side != base:
            accepted, drafted = sum(run.accepted for run in own), sum(run.drafted for run in own)
            same = sum(run.tokens == plain.tokens for run, plain in zip(own, runs[base], strict=True))
            ratio = rates[side] / rates[base]
            line += f", {ratio:.2f}x {base}, {accepted} of {drafted} drafted tokens accepted"
            line += f", {same} of {len(own)} answers the same"
            holds = base != PLAIN or (same == len(own) and ratio >= TARGETS.get((workload, side), 0))
        if side == DRAFT and THEIR_DRAFT in rates:
            line += f", {rates[DRAFT] / rates[THEIR_DRAFT]:.2f}x {THEIR_DRAFT}"
            holds &= rates[DRAFT] > rates[THEIR_DRAFT]
        print(line + ("" if holds else "  MISSED"), flush=True)
        met &= holds
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", type=Path, help="a smaller model, which is timed on chat")
    parser.add_argument("--llama-server", type=Path, metavar="PROGRAM", help="also time llama.cpp on chat")
    parser.add_argument("--llama-flags", default="", metavar="FLAGS", help="for its speculation, as one argument")
    parser.add_argument("--only", action="append", choices=WORKLOADS)
    parser.add_argument("--prompts", type=int, metavar="N", help="of each workload (default: all)")
    parser.add_argument("--tokens", type=int, default=64, metavar="N", help="the longest answer (default: 64)")
    parser.add_argument("--temperature", type=float, default=0)
    args = parser.parse_args()
    if args.llama_server and not args.draft:
        parser.error("--llama-server needs --draft")

    drafts = {PLAIN: False, LOOKUP: "lookup"} | ({DRAFT: args.draft} if args.draft else {})
    pipes = {
        side: MllamaPipeline.from_single_file(args.model, device="cpu", draft=draft) for side, draft in drafts.items()
    }
    print(*(f"{key} {value}" for key, value in setting(pipes[PLAIN]).items()), sep=", ")
    sides: dict[str, Callable[[Case, argparse.Namespace], Run]] = {}
    for side, pipe in pipes.items():
        pipe.set_progress_bar_config(disable=True)
        sides[side] = partial(ours, pipe)

    met, workloads = True, args.only or list(WORKLOADS)
    with ExitStack() as servers:
        if args.llama_server and "chat" in workloads:
            drafting = ["--spec-type", "draft-simple", "--model-draft", args.draft, *args.llama_flags.split()]
            for side, flags in (THEIR_PLAIN, []), (THEIR_DRAFT, drafting):
                serving = llama_server.serving(args.llama_server, args.model, torch.get_num_threads(), flags)
                sides[side] = partial(theirs, servers.enter_context(serving), pipes[PLAIN])
        for run in sides.values():  # It reads the weights.
            run(Case("Count to ten."), argparse.Namespace(tokens=8, temperature=0))

        for workload in workloads:
            order = list(sides) if workload == "chat" else [PLAIN, LOOKUP]
            runs = {side: [] for side in order}
            for number, case in enumerate(WORKLOADS[workload][: args.prompts]):
                for side in order[:: -1 if number % 2 else 1]:
                    runs[side].append(run := sides[side](case, args))
                    print(f"{workload} {number}, {side}: {len(run.tokens)} in {run.seconds:.2f} s", file=sys.stderr)
            met &= report(workload, runs)
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())
