"""The `mllama-gguf` command. It imports torch only once the arguments are known to be good."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from mllama_gguf.errors import GGUFError

if TYPE_CHECKING:
    from mllama_gguf.generation.results import Stats
    from mllama_gguf.pipeline import MllamaPipeline


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mllama-gguf", description="Run GGUF files of Llama 3.2 Vision.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('mllama-gguf')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> Callable[..., object]:
        """Add a command with the arguments that load a model, and return its `add_argument`."""
        # No abbreviations: each would break once a later flag began the same way.
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(run=run)
        add = own.add_argument_group("loading").add_argument
        add("source", metavar="SOURCE", help="a GGUF file, 'demo', ollama:NAME, a Hub URL, or org/repo[:Q4_K_M]")
        add("--projector", metavar="SOURCE", help="a two-file model's mmproj file, if it is not beside the model")
        add("--no-projector", dest="projector", action="store_const", const=False, help="load only its text half")
        add("--layout", metavar="NAME", help="override what is detected: two-files, ollama-0.7.0, ollama-0.7.1, ...")
        add("--max-length", type=int, default=8192, metavar="N", help="of prompt plus answer (default: %(default)s)")
        add("--device-map", metavar="MAP", help="'auto' offloads what the GPUs cannot hold; or a device, such as cpu")
        add("--kernels", choices=["auto", "torch"], default="auto", help="'torch' is plain operators: exact but slow")
        return own.add_argument

    add = command("generate", _generate, "answer one prompt, about pictures or not")
    add("--prompt", required=True, metavar="TEXT", help="the question")
    add("--image", action="append", default=[], metavar="FILE", help="a picture's path or URL; repeat for several")
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="skip the chat template, and honour special tokens in the prompt")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the one that Ollama stored, or 0.6)")
    add("--seed", type=int, metavar="N", help="make sampling repeatable")
    add("--max-new-tokens", type=int, metavar="N", help="the longest answer (default: Ollama's, or 512)")
    add("--compile", action="store_true", help="compile the repeated layers with torch.compile")

    add = command("inspect", _inspect, "show a model's layout, shapes, types, kernels, memory, and what it lacks")
    add("--json", action="store_true", help="print JSON, which also lists every tensor")

    add = command("bench", _bench, "time a model on this machine: decoding, a batch, a long prompt and a picture")
    add("--tiles", type=int, metavar="N", help="the picture's size, from 0 for none to 4 (default: 1)")
    add("--compile", action="store_true", help="compile the repeated layers first")
    add("--json", action="store_true", help="print JSON")
    return parser


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _inspect(args: argparse.Namespace) -> None:
    from mllama_gguf.generation.settings import check_count
    from mllama_gguf.inspection import describe, render
    from mllama_gguf.loaders import load_checkpoint
    from mllama_gguf.model.options import LoadOptions

    check_count("--max-length", args.max_length)
    options = LoadOptions.parse(**_given(args, "projector", "layout", "device_map", "kernels"))
    report = describe(load_checkpoint(args.source, options.files), options, args.max_length)
    print(json.dumps(report, indent=2) if args.json else render(report), flush=True)
    if report["errors"]:
        raise GGUFError(report["errors"][0])


def _load(args: argparse.Namespace) -> "MllamaPipeline":
    from mllama_gguf.pipeline import MllamaPipeline

    return MllamaPipeline.from_single_file(
        args.source, **_given(args, "projector", "layout", "device_map", "kernels", "max_length")
    )


@contextmanager
def _running_the_model() -> Iterator[None]:
    """Turns torch's errors into those that `main` reports in a line."""
    import torch
    from torch._dynamo.exc import ShortenTraceback

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(error) from error
    except ShortenTraceback as error:  # Any failure of the compiler, such as the lack of one for C++.
        raise OSError(f"--compile failed. {str(error).splitlines()[0]}") from error


def _bench(args: argparse.Namespace) -> None:
    from mllama_gguf.benchmark import measure, render

    with _running_the_model():
        report = measure(_load(args), args.tiles, compiled=args.compile, say=partial(print, file=sys.stderr))
    print(json.dumps(report, indent=2) if args.json else render(report), flush=True)


def _generate(args: argparse.Namespace) -> None:
    import torch

    pipe = _load(args)
    if args.compile:
        pipe.compile()
    stream = pipe.stream(
        args.prompt,
        args.image,
        **_given(args, "system", "raw", "temperature", "max_new_tokens"),
        generator=None if args.seed is None else torch.Generator().manual_seed(args.seed % 2**64),
    )
    with _running_the_model():
        for piece in stream:
            print(piece, end="", flush=True)
    print(flush=True)

    assert stream.result is not None
    if stream.result.finish_reasons == ["length"]:
        print("The answer was cut off by --max-new-tokens or --max-length.", file=sys.stderr)
    print(_figures(stream.result.stats) + (" (compiling included)" if args.compile else ""), file=sys.stderr)


def _figures(stats: "Stats") -> str:
    return (
        f"{stats.prompt_tokens} prompt tokens, {stats.new_tokens} new; "
        f"first token in {stats.seconds_to_first_token:.2f} s, "
        f"{stats.tokens_per_second:.2f} tokens/s, {stats.bytes_per_second / 1e9:.2f} GB/s"
    )


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"mllama-gguf: warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            args.run(args)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}." if named else error  # type: ignore[union-attr]
        print(f"mllama-gguf: error: {message}", file=sys.stderr)
        return 1
    return 0
