"""What each command does with its flags. Each imports what it needs, so that --help imports none of it."""

import argparse
import ipaddress
import json
import os
import shlex
import sys
from functools import partial

from mllama_gguf.apps.cli.messages import running_the_model, show_figures, show_logprobs, with_progress
from mllama_gguf.apps.cli.options import (
    LOADING,
    PLACING,
    existing_folder,
    given_flags,
    load,
    loading,
    refuse_flags,
    sampling,
    seeding,
    writing_files,
)
from mllama_gguf.apps.cli.streams import read_pipe, say, show
from mllama_gguf.errors import GGUFError, warn_once

# The flags of `bench` that suit only one kind of model.
_DIFFUSION_FLAGS = "pixels", "config"
_LANGUAGE_FLAGS = (
    "tiles",
    "lora",
    "lora_scale",
    *(name for name in LOADING if name not in ("device", "dtype", "kernels")),
)


def inspect(args: argparse.Namespace) -> None:
    from mllama_gguf.apps.inspect import describe, render
    from mllama_gguf.engine.params import check_count
    from mllama_gguf.mllama.checkpoint import load_checkpoint
    from mllama_gguf.packing.options import LoadOptions

    check_count("--max-length", args.max_length)
    options = LoadOptions.parse(**loading(args, *PLACING))
    report = describe(load_checkpoint(args.source, options.files), options, args.max_length)
    show(json.dumps(report, indent=2) if args.json else render(report))
    if report["errors"]:
        raise GGUFError(report["errors"][0])


def bench(args: argparse.Namespace) -> None:
    from mllama_gguf.apps.bench import is_language_model

    options = loading(args, "kernels", *_DIFFUSION_FLAGS)
    with running_the_model():
        if is_language_model(args.source):
            from mllama_gguf.apps.bench import mllama

            refuse_flags(args, "a language model", *_DIFFUSION_FLAGS)
            report, render = mllama.measure(load(args), args.tiles, compiled=args.compile, say=say), mllama.render
        else:
            from mllama_gguf.apps.bench import diffusion

            refuse_flags(args, "a diffusion transformer", *_LANGUAGE_FLAGS)
            report, render = diffusion.measure(args.source, compiled=args.compile, say=say, **options), diffusion.render
    show(json.dumps(report, indent=2) if args.json else render(report))


def convert(args: argparse.Namespace) -> None:
    from mllama_gguf.mllama.convert import convert_checkpoint

    names = "type", "vision_type", "vision_features", "lora", "lora_scale", "overwrite", "projector", "layout"
    with writing_files():
        path = convert_checkpoint(args.source, args.out, **given_flags(args, *names))
    show(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB)")


def export(args: argparse.Namespace) -> None:
    from mllama_gguf.export import export_programs

    names = "prompt", "image", "max_length", "batch_size", "kernels", "vision_precision", "target", "max_new_tokens"
    with writing_files(), running_the_model("Compiling"):
        given = given_flags(args, *names, "projector", "layout", "verify", "verify_only")
        path = export_programs(args.source, args.out, **given)
    if not args.verify_only:
        show(f"Wrote {path}")
        programs = json.loads(path.read_bytes())["programs"].values()
        if commands := [line for program in programs for line in program.get("commands", {}).values()]:
            folder = f'"{path.parent}"' if sys.platform == "win32" else shlex.quote(str(path.parent))
            show("\n".join([f"cd {folder}", *commands]))


def generate(args: argparse.Namespace) -> None:
    if args.image.count("-") > 1:
        raise ValueError("Only one image can come from the pipe.")
    images = [read_pipe() if image == "-" else image for image in args.image]

    from mllama_gguf.apps.warmup import warm_up
    from mllama_gguf.pipeline import client_of

    options = sampling(args) | seeding(args) | given_flags(args, "system", "raw", "chat_template_kwargs", "logprobs")
    client = client_of(load(args, compiled=args.compile))
    (request,) = client.prepare(args.question if args.prompt is None else args.prompt, images, options)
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
    if "-" in args.image:
        raise ValueError("chat reads its messages from the pipe, so --image cannot. Give the image's path.")

    from mllama_gguf.apps.cli.chat import Chat
    from mllama_gguf.apps.warmup import warm_up
    from mllama_gguf.pipeline import client_of

    options = sampling(args) | seeding(args) | given_flags(args, "chat_template_kwargs")
    pipe = load(args, compiled=args.compile)
    conversation = Chat(pipe, args.system, options)
    for source in args.image:
        conversation.attach(source)
    if args.compile:
        with running_the_model():
            warm_up(client_of(pipe), images=True, batches=False)
    conversation.run()


def serve(args: argparse.Namespace) -> None:
    from mllama_gguf.apps import serving
    from mllama_gguf.apps.warmup import warm_up
    from mllama_gguf.pipeline import client_of

    key = os.environ.get("MLLAMA_GGUF_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key == key.strip()):
        raise ValueError("The API key must be ASCII, not empty, and without space at its ends.")
    access = serving.Access(args.allow_urls, list(map(existing_folder, args.allow_files)))
    defaults = sampling(args) | given_flags(args, "seed", "system", "chat_template_kwargs")
    with serving.listen(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            warn_once(f"Anyone who can reach {host} can use this server. Set --api-key.")
        with serving.single_threaded():
            client = client_of(load(args, compiled=args.compile))
        # A token that the model lacks fails here, and not in every request.
        client.params(given_flags(args, "logit_bias"))
        dispatcher = serving.Dispatcher(serving.Preparer(client, args.max_images, access, defaults), args.parallel)
        card = serving.Card.of(client, args.source, args.served_name)
        app = serving.make_app(dispatcher, card, api_key=key, origins=args.allow_origin, max_queue=args.max_queue)
        serving.log_to_stderr(args.log_level)
        say(f"Serving {args.source} at http://{f'[{host}]' if ':' in host else host}:{port}")
        warm = partial(warm_up, client, images=args.max_images > 0, batches=args.parallel > 1)
        try:
            with running_the_model():  # Clients that connect meanwhile wait in the listener's queue.
                dispatcher.prepare_model(warm)
            say("Ready")
            serving.Server(app, dispatcher, args.shutdown_timeout).run([listener])
        finally:
            if dispatcher.working:  # Python would wait for the threads, and one may be in a long step.
                os._exit(130)
