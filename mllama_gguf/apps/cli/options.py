"""From flags to the library's keywords. Each function imports what it needs, so that --help imports none of it."""

import argparse
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mllama_gguf.errors import InputError
from mllama_gguf.paths import typed_path

if TYPE_CHECKING:
    from mllama_gguf.pipeline import MllamaPipeline

PLACING = "projector", "layout", "device", "device_map", "max_memory", "dtype", "kernels"
LOADING = *PLACING, "max_length", "vision_precision", "max_tiles", "draft"
_SAMPLING = "temperature", "top_p", "top_k", "min_p", "stop", "max_new_tokens", "logit_bias"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
_MAX_SCHEMA_FILE_BYTES = 1 << 26


def given_flags(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def refuse_flags(args: argparse.Namespace, kind: str, *names: str) -> None:
    for name, value in given_flags(args, *names).items():
        flag = "--" + "no-" * (value is False) + name.replace("_", "-")
        raise ValueError(f"{flag} does not apply to {args.source}, which is {kind}. Leave it out.")


def loading(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    import torch

    from mllama_gguf.packing.devices import default_device, named_device

    given = given_flags(args, *names) | ({"dtype": getattr(torch, args.dtype)} if args.dtype else {})
    if args.device is not None:
        given["device"] = device = named_device(int(args.device) if args.device.isdigit() else args.device)
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if device.type not in ("cpu", "cuda", accelerator and accelerator.type):
            raise ValueError(f"torch {torch.__version__} cannot run on {device} here.")
    if size := (args.max_memory or {}).get(None):
        on_a_cluster = getattr(args, "ray", None)  # Whose workers may have GPUs though this machine has none.
        device = given.pop("device", None) or (torch.device("cuda") if on_a_cluster else default_device())
        given["max_memory"] = {device.index or 0 if device.type == "cuda" else device.type: size}
    return given


def load(args: argparse.Namespace, *, compiled: bool = False) -> "MllamaPipeline":
    from mllama_gguf.pipeline import MllamaPipeline

    scale = lora_scale(args)
    pipe = MllamaPipeline.from_single_file(args.source, **loading(args, *LOADING))
    if args.lora is not None:
        pipe.load_lora_weights(args.lora, scale=scale)
    return pipe.compile() if compiled else pipe


def lora_scale(args: argparse.Namespace) -> float:
    """The adapter is checked too, before a model is fetched."""
    from mllama_gguf.loaders import HubOptions
    from mllama_gguf.loaders.gguf_adapter import read_adapter
    from mllama_gguf.mllama.names import adapter_tensor
    from mllama_gguf.packing import lora

    if args.lora is None and args.lora_scale is not None:
        raise ValueError("--lora-scale needs --lora.")
    lora.check_scale(scale := 1.0 if args.lora_scale is None else args.lora_scale)
    if args.lora is not None:
        lora.import_peft()
        read_adapter(args.lora, adapter_tensor, HubOptions())
    return scale


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """The pipeline's keywords, checked before a model is fetched."""
    from mllama_gguf.engine.params import SamplingParams

    SamplingParams.parse({}, options := given_flags(args, *_SAMPLING, *_PENALTIES))
    return options if args.json_schema is None else options | {"json_schema": _schema(args.json_schema)}


def _schema(given: str) -> Any:
    """From its text, or from a file in any encoding that JSON may have."""
    from mllama_gguf.engine.grammar import check_schema

    if given.lstrip().startswith("{"):
        check_schema(given)
        return given
    try:
        with typed_path(given).open("rb") as file:
            schema = json.loads(file.read(_MAX_SCHEMA_FILE_BYTES))
        check_schema(schema)
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, InputError) else f"This is not JSON of at most 64 MiB: {error}."
        raise ValueError(f"{given}: {cause}") from None
    return schema


def seeding(args: argparse.Namespace) -> dict[str, Any]:
    from mllama_gguf.engine.sampling import seeded

    return {} if args.seed is None else {"generator": seeded(args.seed)}


def existing_folder(name: str) -> Path:
    if not (path := typed_path(name)).is_dir():
        raise NotADirectoryError(f"{name} is not a folder." if path.exists() else f"There is no folder {name}.")
    return path.resolve()


@contextmanager
def writing_files() -> Iterator[None]:
    """Being told to end raises, as Ctrl-C does, so that what is half written gets removed."""
    ending = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]
    ending = [each for each in ending if signal.getsignal(each) == signal.SIG_DFL]  # nohup ignores one.
    for each in ending:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in ending:
            signal.signal(each, signal.SIG_DFL)
