"""What the commands print besides their results: mistakes in a line, progress, and figures."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mllama_gguf.apps.cli.streams import say

if TYPE_CHECKING:
    from mllama_gguf.engine.request import Request
    from mllama_gguf.engine.results import MllamaPipelineOutput

MISTAKES = ValueError, OSError, MemoryError, FloatingPointError, ImportError  # They need no traceback.


def describe(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else str(error)


@contextmanager
def running_the_model(compiling: str = "--compile") -> Iterator[None]:
    """Turns torch's errors into `MISTAKES`."""
    import torch

    from mllama_gguf.internals import compiler_error

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(error) from error
    except compiler_error() as error:
        cause = str(error).splitlines()[0]
        if sys.platform == "win32" and "InvalidCxxCompiler" in cause:
            cause += " torch needs Visual Studio's C++ compiler, and its x64 Native Tools prompt."
        raise OSError(f"{compiling} failed. {cause}") from error


def with_progress(pieces: Iterator[str], request: "Request") -> Iterator[str]:
    """On a terminal, a bar shows the wait for the first piece, and is then erased."""
    from tqdm import tqdm

    from mllama_gguf.engine.progress import ProgressBar

    with tqdm(disable=None, leave=False, bar_format="Starting") as bar:
        request.call.on_progress = ProgressBar(bar).show
        first = next(pieces, None)
    if first is not None:
        yield first
        yield from pieces


def show_logprobs(request: "Request") -> None:
    def described(token: int, logprob: float) -> str:
        text = request.answer.tokenizer.spelling(token).decode(errors="replace")
        return f"{logprob:.3f} {json.dumps(text, ensure_ascii=False)} ({token})"

    for each in request.logprobs:
        alternatives = ", ".join(described(*pair) for pair in each.top)
        say(f"{described(each.id, each.logprob):32} {alternatives}".rstrip())


def show_figures(result: "MllamaPipelineOutput") -> None:
    if result.finish_reasons == ["length"]:
        say("The answer was cut off by --max-new-tokens or --max-length.")
    stats = result.stats
    if stats.drafted_tokens:
        say(f"{stats.accepted_tokens} of {stats.drafted_tokens} drafted tokens were accepted.")
    say(
        f"{stats.prompt_tokens} prompt tokens, {stats.new_tokens} new; "
        f"first token in {stats.seconds_to_first_token:.2f} s, "
        f"{stats.tokens_per_second:.2f} tokens/s, {stats.bytes_per_second / 1e9:.2f} GB/s"
    )
