"""What each command does with its flags. Each imports what it needs, so that --help imports none of it."""

import argparse
import ipaddress
import json
import logging
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mllama_gguf.cli.reporting import running_the_model, show_figures, show_logprobs, with_progress
from mllama_gguf.cli.streams import show
from mllama_gguf.errors import GGUFError, InputError, warn_once
from mllama_gguf.paths import real_path, typed_path

if TYPE_CHECKING:
    from mllama_gguf.pipeline import MllamaPipeline

_PLACING = "projector", "layout", "device", "device_map", "max_memory", "dtype", "kernels"
_LOADING = *_PLACING, "max_length", "vision_precision", "max_tiles", "draft"
_SAMPLING = "temperature", "top_p", "top_k", "min_p", "stop", "max_new_tokens", "logit_bias"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
_MAX_SCHEMA_FILE_BYTES = 1 << 26


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _loading(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    import torch

    from mllama_gguf.weights.devices import default_device, named_device

    given = _given(args, *names) | ({"dtype": getattr(torch, args.dtype)} if args.dtype else {})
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


def inspect(args: argparse.Namespace) -> None:
    from mllama_gguf.engine.params import check_count
    from mllama_gguf.inspection import describe, render
    from mllama_gguf.loaders import load_checkpoint
    from mllama_gguf.weights.options import LoadOptions

    check_count("--max-length", args.max_length)
    options = LoadOptions.parse(**_loading(args, *_PLACING))
    report = describe(load_checkpoint(args.source, options.files), options, args.max_length)
    show(json.dumps(report, indent=2) if args.json else render(report))
    if report["errors"]:
        raise GGUFError(report["errors"][0])


def _load(args: argparse.Namespace, *, compiled: bool = False) -> "MllamaPipeline":
    from mllama_gguf.pipeline import MllamaPipeline

    scale = _lora_scale(args)
    pipe = MllamaPipeline.from_single_file(args.source, **_loading(args, *_LOADING))
    if args.lora is not None:
        pipe.load_lora_weights(args.lora, scale=scale)
    return pipe.compile() if compiled else pipe


def _lora_scale(args: argparse.Namespace) -> float:
    """The adapter is checked too, before a model is fetched."""
    from mllama_gguf.loaders import HubOptions
    from mllama_gguf.loaders.gguf_adapter import read_adapter
    from mllama_gguf.weights import lora

    if args.lora is None and args.lora_scale is not None:
        raise ValueError("--lora-scale needs --lora.")
    lora.check_scale(scale := 1.0 if args.lora_scale is None else args.lora_scale)
    if args.lora is not None:
        lora.import_peft()
        read_adapter(args.lora, HubOptions())
    return scale


def _sampling(args: argparse.Namespace) -> dict[str, Any]:
    """The pipeline's keywords, checked before a model is fetched."""
    from mllama_gguf.engine.params import SamplingParams

    SamplingParams.parse({}, options := _given(args, *_SAMPLING, *_PENALTIES))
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


def _seeded(args: argparse.Namespace) -> dict[str, Any]:
    from mllama_gguf.engine.sampling import seeded

    return {} if args.seed is None else {"generator": seeded(args.seed)}


def _folder(name: str) -> Path:
    if not (path := typed_path(name)).is_dir():
        raise NotADirectoryError(f"{name} is not a folder." if path.exists() else f"There is no folder {name}.")
    return path.resolve()


def bench(args: argparse.Namespace) -> None:
    from mllama_gguf.benchmark import measure, render

    with running_the_model():
        report = measure(_load(args), args.tiles, compiled=args.compile, say=partial(print, file=sys.stderr))
    show(json.dumps(report, indent=2) if args.json else render(report))


@contextmanager
def _writing_files() -> Iterator[None]:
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


def convert(args: argparse.Namespace) -> None:
    from mllama_gguf.convert import convert_checkpoint

    names = "type", "vision_type", "lora", "lora_scale", "overwrite", "projector", "layout"
    with _writing_files():
        path = convert_checkpoint(args.source, args.out, **_given(args, *names))
    show(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB)")


def export(args: argparse.Namespace) -> None:
    from mllama_gguf.export import export_programs

    names = "prompt", "image", "max_length", "batch_size", "kernels", "vision_precision", "target", "max_new_tokens"
    with _writing_files(), running_the_model("Compiling"):
        given = _given(args, *names, "projector", "layout", "verify", "verify_only")
        path = export_programs(args.source, args.out, **given)
    if not args.verify_only:
        show(f"Wrote {path}")
        programs = json.loads(path.read_bytes())["programs"].values()
        if commands := [line for program in programs for line in program.get("commands", {}).values()]:
            folder = f'"{path.parent}"' if sys.platform == "win32" else shlex.quote(str(path.parent))
            show("\n".join([f"cd {folder}", *commands]))


def generate(args: argparse.Namespace) -> None:
    from mllama_gguf.pipeline import client_of
    from mllama_gguf.warming import warm_up

    options = _sampling(args) | _seeded(args) | _given(args, "system", "raw", "chat_template_kwargs", "logprobs")
    client = client_of(_load(args, compiled=args.compile))
    (request,) = client.prepare(args.prompt, args.image, options)
    with running_the_model():
        if args.compile:
            warm_up(client, images=bool(args.image), batches=False)
        with client.stream(request) as stream:
            for piece in with_progress(stream, request):
                show(piece, end="")
    show()
    assert stream.result is not None
    show_logprobs(request)
    show_figures(stream.result)


def chat(args: argparse.Namespace) -> None:
    from mllama_gguf.cli.chat import Chat
    from mllama_gguf.pipeline import client_of
    from mllama_gguf.warming import warm_up

    options = _sampling(args) | _seeded(args) | _given(args, "chat_template_kwargs")
    pipe = _load(args, compiled=args.compile)
    conversation = Chat(pipe, args.system, options)
    for source in args.image:
        conversation.attach(source)
    if args.compile:
        with running_the_model():
            warm_up(client_of(pipe), images=True, batches=False)
    conversation.run()


def serve(args: argparse.Namespace) -> None:
    from mllama_gguf.pipeline import client_of
    from mllama_gguf.serving import Access, Card, Dispatcher, Preparer, Server, listen, make_app, single_threaded
    from mllama_gguf.warming import warm_up

    key = os.environ.get("MLLAMA_GGUF_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key == key.strip()):
        raise ValueError("The API key must be ASCII, not empty, and without space at its ends.")
    access = Access(args.allow_urls, list(map(_folder, args.allow_files)))
    defaults = _sampling(args) | _given(args, "seed", "system", "chat_template_kwargs")
    with listen(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            warn_once(f"Anyone who can reach {host} can use this server. Set --api-key.")
        with single_threaded():
            client = client_of(_load(args, compiled=args.compile))
        client.params(_given(args, "logit_bias"))  # A token that the model lacks fails here, and not in every request.
        dispatcher = Dispatcher(Preparer(client, args.max_images, access, defaults), args.parallel)
        card = Card.of(client, args.source)
        app = make_app(dispatcher, card, api_key=key, origins=args.allow_origin, max_queue=args.max_queue)
        log = logging.getLogger("mllama_gguf.serving")
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        log.info("Serving %s at http://%s:%d", args.source, f"[{host}]" if ":" in host else host, port)
        warm = partial(warm_up, client, images=args.max_images > 0, batches=args.parallel > 1)
        try:
            with running_the_model():  # Clients that connect meanwhile wait in the listener's queue.
                dispatcher.prepare_model(warm)
            log.info("Ready")
            Server(app, dispatcher).run([listener])
        finally:
            if dispatcher.working:  # Python would wait for the threads, and one may be in a long step.
                os._exit(130)


def caption(args: argparse.Namespace) -> int:
    folder = _folder(args.folder)
    for first, second in ("preset", "prompt"), ("out", "jsonl"), ("extension", "jsonl"):
        if len(_given(args, first, second)) == 2:
            raise ValueError(f"Give --{first} or --{second}, not both.")
    if args.prefix and args.json_schema:
        raise ValueError("--prefix would break the JSON of --json-schema.")
    if args.workers and not args.ray:
        raise ValueError("--workers needs --ray. On one machine, a single model uses every core.")

    from mllama_gguf.captioning import Captioner, JsonLines, Run, Task, TextFiles, cluster
    from mllama_gguf.captioning.prompts import PRESETS, Template

    preset = None if args.prompt is not None else args.preset or "caption"
    sources = ["projector"] if args.draft == "lookup" else ["projector", "draft"]
    task = Task(
        source=_for_any_directory(args.source),
        loading={
            name: _for_any_directory(value) if name in sources else value
            for name, value in _loading(args, *_LOADING).items()
        },
        lora=args.lora and (str(path.absolute()) if os.path.exists(path := typed_path(args.lora)) else args.lora),  # noqa: PTH110
        lora_scale=_lora_scale(args),
        compile=args.compile,
        folder=folder,
        template=Template(PRESETS[preset] if preset else args.prompt, args.tags_extension),
        system=args.system,
        template_variables=args.chat_template_kwargs,
        sampling={"temperature": 0} | _sampling(args),
        seed=args.seed,
        prefix=args.prefix,
        one_line=preset in ("caption", "tags") and args.json_schema is None,  # Trainers read only the first line.
    )
    if args.ray:
        cluster.check_address(args.ray)
    output: TextFiles | JsonLines
    if args.jsonl is None:
        out, tags = real_path(typed_path(args.out or folder)), args.tags_extension if task.template.reads_tags else None
        output = TextFiles(out, folder, args.extension or ".txt", tags, overwrite=args.overwrite)
    else:
        output = JsonLines(typed_path(args.jsonl), folder)

    with _writing_files(), closing(output):
        run = Run(folder, output, args.overwrite, args.report and typed_path(args.report))
        with running_the_model():
            if args.ray:
                run.caption(partial(cluster.caption_on_cluster, task, args.ray, args.workers), args.batch_size)
            else:
                run.caption(lambda batches: Captioner(task).caption(batches), args.batch_size)
        run.write_report()
    show(run.summary())
    return int(bool(run.failures))


def _for_any_directory(source: Any) -> Any:
    """A worker starts in another directory than this one."""
    return str(Path(source).absolute()) if source and os.path.isfile(source) else source  # noqa: PTH113
