"""What the commands print besides their results: mistakes in a line, and figures."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mllama_gguf.generation.results import MllamaPipelineOutput

MISTAKES = ValueError, OSError, MemoryError, FloatingPointError, ImportError  # They need no traceback.


def describe(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else str(error)


@contextmanager
def running_the_model(compiling: str = "--compile") -> Iterator[None]:
    """Turns torch's errors into `MISTAKES`."""
    import torch
    from torch._dynamo.exc import ShortenTraceback

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(error) from error
    except ShortenTraceback as error:  # Any failure of the compiler, such as the lack of one for C++.
        cause = str(error).splitlines()[0]
        if sys.platform == "win32" and "InvalidCxxCompiler" in cause:
            cause += " torch needs Visual Studio's C++ compiler, and its x64 Native Tools prompt."
        raise OSError(f"{compiling} failed. {cause}") from error


def show_figures(result: "MllamaPipelineOutput", note: str = "") -> None:
    if result.finish_reasons == ["length"]:
        print("The answer was cut off by --max-new-tokens or --max-length.", file=sys.stderr)
    stats = result.stats
    print(
        f"{stats.prompt_tokens} prompt tokens, {stats.new_tokens} new; "
        f"first token in {stats.seconds_to_first_token:.2f} s, "
        f"{stats.tokens_per_second:.2f} tokens/s, {stats.bytes_per_second / 1e9:.2f} GB/s{note}",
        file=sys.stderr,
    )
