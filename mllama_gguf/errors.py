"""How the package reports trouble."""

import functools
import traceback
import warnings

# For what the pipeline's model and processor do not imitate.
USE_LOAD_MODEL = "mllama_gguf.load_model gives transformers' own model and processor for the same file."
_OUT_OF_MEMORY = "can't allocate memory", "not enough memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"


class GGUFError(ValueError):
    """A file is damaged, or is not a supported model."""


class FileChanged(GGUFError):
    """A loaded model's file was written in place."""


class InputError(ValueError):
    """A prompt, an image or a setting is unfit. The server blames its client for these, and for no other error."""


class LimitError(InputError):
    """Some input is past a stated limit of size or count."""


def not_imitated(owner: object, name: str) -> AttributeError:
    return AttributeError(f"{type(owner).__name__} has no attribute {name!r}. {USE_LOAD_MODEL}")


@functools.cache
def warn_once(message: str) -> None:
    """Warn once a process. Python's own memory of warnings is wiped whenever a library touches the filters."""
    warnings.warn(message, stacklevel=3)


def warn_of_loss(message: str) -> None:
    """Warn each time, for text or data that a call left out. `warnings.warn` would show a repeated one only once."""
    caller = traceback.extract_stack(limit=3)[0]
    warnings.warn_explicit(message, UserWarning, caller.filename, caller.lineno or 0)


def cause_of(error: Exception) -> str:
    """Its last line. A compiler puts the source that it failed on before that."""
    return (str(error).strip().splitlines() or [repr(error)])[-1]


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator raises torch's own class for it."""
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)
    return said or type(error).__name__ == "OutOfMemoryError"
