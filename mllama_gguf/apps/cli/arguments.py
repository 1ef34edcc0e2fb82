"""The commands' flags."""

import argparse
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from mllama_gguf._version import VERSION
from mllama_gguf.apps.cli import commands
from mllama_gguf.apps.cli.caption import caption, check_caption
from mllama_gguf.paths import typed_path
from mllama_gguf.processing.suffixes import SUFFIXES

_KERNELS = "auto", "torch"
_PRECISIONS = "auto", "full"
_DTYPES = "float32", "bfloat16", "float16"
_LOG_LEVELS = "debug", "info", "warning", "error"
_MAX_BANNED, _LONGEST_BANNED = 2000, 200
_Add = Callable[..., object]  # An `add_argument`.


def _whole(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, got {text}")
        return int(text)

    return number


def _pixels(text: str) -> int:
    if not text.isdecimal() or int(text) not in range(16, 4097, 16):
        raise argparse.ArgumentTypeError(f"must be a multiple of 16, up to 4096, got {text}")
    return int(text)


def _extension(text: str) -> str:
    if not (name := text.removeprefix(".")).isalnum():
        raise argparse.ArgumentTypeError(f"must be letters and digits, as .txt is, got {text!r}")
    return f".{name}"


def _words(text: str) -> list[str]:
    words = [" ".join(word.split()) for word in text.split(",") if word.strip()]
    if not 0 < len(words) <= _MAX_BANNED or max(map(len, words)) > _LONGEST_BANNED:
        raise argparse.ArgumentTypeError(
            f"must be 1 to {_MAX_BANNED} words or phrases of up to {_LONGEST_BANNED} characters"
        )
    return words


def _json_object(text: str) -> dict[str, object]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a JSON object, got {text:.80}")


def _memory(text: str) -> dict[int | str | None, str]:
    """As the keyword `max_memory` takes it, but with None for a size that names no device."""
    sizes: dict[int | str | None, str] = {}
    for entry in text.split(","):
        match = re.fullmatch(
            r"(?:(?:(?:cuda:)?(\d+)|(cpu))[=:])?(\d+(?:\.\d+)?[kmg])(i?)b?", "".join(entry.lower().split())
        )
        if not match or (place := int(match[1]) if match[1] else match[2]) in sizes or (place is None and "," in text):
            raise argparse.ArgumentTypeError(f"must be a size such as 6GB, or one for each device, got {text!r:.80}")
        sizes[place] = f"{match[3].upper()}{match[4]}B"
    return sizes


def _add_placing(add: _Add, max_length: int | None = 8192) -> None:
    add("--max-length", type=int, default=max_length, metavar="N", help="of prompt plus answer (default: 8192)")
    add("--device", metavar="DEVICE", help="cpu, cuda, cuda:1, ... (default: a GPU, with what does not fit offloaded)")
    add("--device-map", metavar="MAP", help="'auto' or 'sequential' spread the model over all GPUs")
    add("--max-memory", type=_memory, metavar="SIZES", help="for weights on the device, as 6GB; or 0=6GB,1=10GB")
    add("--dtype", choices=_DTYPES, help="the compute type (default: the fastest on the device)")
    add("--kernels", choices=_KERNELS, default="auto", help="'torch' is plain operators: exact but slow")


def _add_speed(add: _Add) -> None:
    add("--vision-precision", choices=_PRECISIONS, help="'auto' may run the vision tower in 8 and 16 bits")
    add("--max-tiles", type=_whole(1, 16), metavar="N", help="shrink each image to fit so many tiles (default: 4)")
    add("--draft", metavar="SOURCE", help="speculate with a smaller model, or 'lookup' (default: lookup where exact)")
    add("--no-draft", dest="draft", action="store_const", const=False, help="decode without speculation")


def _add_lora(add: _Add) -> None:
    add("--lora", metavar="ADAPTER", help="a LoRA adapter: a PEFT folder or repository, or a GGUF file")
    add("--lora-scale", type=float, metavar="X", help="multiply the adapter's effect (default: 1)")


def _add_sampling(add: _Add, *, temperature: str = "the model's own, or 0.6", tokens: str = "512") -> None:
    add("--system", metavar="TEXT", help="a system message")
    add("--chat-template-kwargs", type=_json_object, metavar="JSON", help="variables for the file's chat template")
    add("--temperature", type=float, metavar="T", help=f"0 is greedy (default: {temperature})")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens up to this share (default: 0.9)")
    add("--top-k", type=int, metavar="K", help="sample from this many tokens at most")
    add("--min-p", type=float, metavar="P", help="leave out tokens under this share of the likeliest")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, tokens seen before are less likely")
    add("--presence-penalty", type=float, metavar="X", help="taken off the logit of each token that the answer has")
    add("--frequency-penalty", type=float, metavar="X", help="taken off once for each time that the answer has it")
    add("--logit-bias", type=_json_object, metavar="JSON", help='added to the logits of token ids, as {"42": -100}')
    add("--stop", action="append", metavar="TEXT", help="end the answer before this; repeat for several")
    add("--seed", type=int, metavar="N", help="make sampling repeatable")
    add("--max-new-tokens", type=int, metavar="N", help=f"the longest answer (default: Ollama's, or {tokens})")
    add("--json-schema", metavar="FILE", help="answer in JSON that follows a schema, given as a file or as its text")
    add("--compile", action="store_true", help="compile the repeated layers with torch.compile")


def _is_an_image(text: str) -> bool:
    path = typed_path(text.partition("#page=")[0])
    return path.suffix.lower() in SUFFIXES and os.path.isfile(path)  # noqa: PTH113 (pathlib raises for a long name.)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    args = (parser := make_parser()).parse_args(argv)
    if args.run is commands.generate and _is_an_image(args.question or ""):
        parser.error(f"{args.question} is an image, and not a question. Repeat --image for each: --image A --image B")
    if args.run is commands.generate and (args.question is None) == (args.prompt is None):
        parser.error('generate needs one question, as in: generate SOURCE "What is this?" --image FILE, or as --prompt')
    return args


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mllama-gguf", description="Run GGUF files of Llama 3.2 Vision.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str,
        run: Callable[[argparse.Namespace], int | None],
        summary: str,
        *,
        check: Callable[[argparse.Namespace], object] = lambda _: None,
        flags: Sequence[Callable[[_Add], None]] = (_add_placing, _add_speed, _add_lora),
    ) -> _Add:
        """Add a command with the arguments that find a model, and `flags` to load it. Returns its `add_argument`.

        `check` finds what mistakes it can before torch is imported.
        """
        # No abbreviations: each would break once a later flag began the same way.
        own = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(run=run, check=check)
        add = own.add_argument_group("loading").add_argument
        add("source", metavar="SOURCE", help="a GGUF file, 'demo', ollama:NAME, a Hub URL, or org/repo[:Q4_K_M]")
        add("--projector", metavar="SOURCE", help="a two-file model's mmproj file, if it is not beside the model")
        add("--no-projector", dest="projector", action="store_const", const=False, help="load only its text half")
        add("--layout", metavar="NAME", help="override what is detected: two-files, ollama-0.7.0, ollama-0.7.1, ...")
        for add_flags in flags:
            add_flags(add)
        return own.add_argument

    add = command("generate", commands.generate, "answer one prompt, about images or not")
    # Before Python 3.12, a positional with nargs="?" cannot come after a flag.
    vars(add("question", metavar="[QUESTION]", help="what to ask"))["required"] = False
    add("--prompt", metavar="TEXT", help="the same, as a flag")
    add(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="a path, a URL, scan.pdf#page=2, or - for a pipe; repeatable",
    )
    add("--raw", action="store_true", help="skip the chat template, and honour special tokens in the prompt")
    add("--logprobs", type=_whole(0, 20), metavar="N", help="list each token's log probability, and N alternatives")
    _add_sampling(add)

    add = command("chat", commands.chat, "talk about images in the terminal")
    add("--image", action="append", default=[], metavar="FILE", help="a path or URL for the first message; repeatable")
    _add_sampling(add)

    add = command("serve", commands.serve, "answer OpenAI's and Ollama's clients over HTTP")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, this machine alone)")
    add("--port", type=_whole(0, 65535), default=8000, help="0 takes a free one (default: 8000)")
    add("--served-name", action="append", default=[], metavar="NAME", help="list the model so; repeat for several")
    add("--api-key", metavar="KEY", help="refuse clients without it (default: $MLLAMA_GGUF_API_KEY, or none)")
    add("--allow-urls", action="store_true", help="fetch the images that clients name by any http(s) URL")
    add("--allow-files", action="append", default=[], metavar="FOLDER", help="open file:// images under this folder")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help="let these web pages call; * is any text")
    add("--max-images", type=_whole(0, 64), default=16, metavar="N", help="in one request (default: 16)")
    add("--parallel", type=_whole(1, 256), default=8, metavar="N", help="requests that run together (default: 8)")
    add("--max-queue", type=_whole(1, 4096), default=64, metavar="N", help="running or waiting (default: 64)")
    add("--log-level", type=str.lower, choices=_LOG_LEVELS, default="info", help="'info', the default, logs requests")
    add(
        "--shutdown-timeout",
        type=_whole(0, 86400),
        default=60,
        metavar="SECONDS",
        help="how long answers may go on after SIGTERM (default: 60)",
    )
    _add_sampling(add, tokens="what --max-length leaves")

    add = command(
        "caption", caption, "caption, tag or transcribe every image and page under a folder", check=check_caption
    )
    add(
        "folder",
        metavar="PATH",
        help="a folder, searched with its subfolders; or one image, PDF, TIFF or scan.pdf#page=2",
    )
    add("--preset", choices=["caption", "tags", "ocr"], help="what to ask (default: caption)")
    add("--prompt", metavar="TEXT", help="your own question, with the variables {name}, {filename}, {folder}, {tags}")
    add("--prefix", default="", metavar="TEXT", help="trigger words to begin each caption with")
    add("--suffix", default="", metavar="TEXT", help="words to end each caption with")
    add("--begin-with", default="", metavar="TEXT", help="words that start the answer, which the model goes on from")
    add("--ban", action="extend", type=_words, default=[], metavar="WORDS", help="keep these out; separate with commas")
    add("--one-line", action="store_true", help="put each caption on one line, as the presets caption and tags do")
    add("--out", metavar="FOLDER", help="write the caption files here, and not beside the images")
    add("--jsonl", metavar="FILE", help="write one file of JSON Lines instead")
    add("--extension", type=_extension, metavar=".EXT", help="of the caption files (default: .txt)")
    add("--tags-extension", type=_extension, default=".txt", metavar=".EXT", help="where {tags} are (default: .txt)")
    add("--overwrite", action="store_true", help="caption the images that have a caption too")
    add("--append", action="store_true", help="add to the caption files that there are, such as a tagger's")
    add("--dry-run", action="store_true", help="list what would be done, and load and write nothing")
    add("--report", metavar="FILE", help="also write an HTML page of thumbnails and captions")
    add("--batch-size", type=_whole(1, 256), default=4, metavar="N", help="images at once (default: 4)")
    add("--ray", metavar="ADDRESS", help="run on the Ray cluster at HOST:PORT, or auto")
    add("--workers", type=_whole(1, 4096), metavar="N", help="with --ray (default: one for each GPU, or else machine)")
    _add_sampling(add, temperature="0", tokens="512; for ocr, what --max-length leaves")

    add = command(
        "inspect",
        commands.inspect,
        "show a model's layout, shapes, types, kernels, memory, and what it lacks",
        flags=[_add_placing],
    )
    add("--json", action="store_true", help="print JSON, which also lists every tensor")

    add = command(
        "bench",
        commands.bench,
        "time a model on this machine: decoding, a batch, a long prompt and an image; or a diffusion step",
        flags=[partial(_add_placing, max_length=None), _add_speed, _add_lora],  # To tell whether it was given.
    )
    add("--tiles", type=int, metavar="N", help="the image's size, from 0 for none to 4 (default: 1)")
    add("--pixels", type=_pixels, metavar="N", help="a diffusion model's width and height (default: 1024)")
    add("--config", metavar="SOURCE", help="a diffusion model's config.json, folder or repository, if it needs one")
    add("--compile", action="store_true", help="compile the repeated layers first")
    add("--json", action="store_true", help="print JSON")

    add = command(
        "convert", commands.convert, "make one GGUF file of a Hugging Face checkpoint, or of a GGUF", flags=[_add_lora]
    )
    add("out", metavar="OUT.gguf", help="the file to write. SOURCE may also be a safetensors folder or repository")
    add("--type", metavar="TYPE", help="F16, BF16, Q8_0, Q6_K, Q5_K_M, Q4_K_M, Q4_0, Q3_K_M or Q2_K; else copy a GGUF")
    add("--vision-type", metavar="TYPE", help="for the vision tower (default: F16, or what a GGUF has)")
    add(
        "--vision-features",
        choices=["meta", "transformers"],
        help="which the weights were trained on (default: those of the transformers that saved them)",
    )
    add("--overwrite", action="store_true", help="replace OUT.gguf if it exists")

    add = command(
        "export", commands.export, "write ahead-of-time programs, with real inputs and expected outputs", flags=[]
    )
    add("out", metavar="OUT", help="a new or empty folder")
    add("--prompt", required=True, action="extend", nargs="+", metavar="TEXT", help="one for each row of the samples")
    add("--image", action="append", metavar="FILE", help="repeat it: they go to the prompts in order, or all to one")
    add("--max-length", type=int, metavar="N", help="the cache's slots, for prompt plus answer (default: 1024)")
    add("--batch-size", type=int, metavar="B", help="the programs' rows (default: the number of prompts)")
    add("--kernels", choices=_KERNELS, help="'torch' is standard operators, which load without this package")
    add("--vision-precision", choices=_PRECISIONS, help="'full' keeps the vision tower in float32")
    add("--target", choices=["pt2", "aoti", "iree"], help="torch.export (default), AOTInductor, or IREE for the CPU")
    add("--verify", action="store_true", help="then generate through the files and the eager model, and compare")
    add("--verify-only", action="store_true", help="check the export that OUT already holds, on these prompts")
    add("--max-new-tokens", type=int, metavar="N", help="the most steps to verify (default: 16)")
    return parser
