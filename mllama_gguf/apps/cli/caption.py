"""The `caption` command."""

import argparse
import os
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mllama_gguf.apps.cli.messages import running_the_model
from mllama_gguf.apps.cli.options import LOADING, existing_folder, loading, lora_scale, sampling, writing_files
from mllama_gguf.apps.cli.streams import show
from mllama_gguf.paths import real_path, typed_path
from mllama_gguf.processing.suffixes import SUFFIXES

if TYPE_CHECKING:
    from mllama_gguf.apps.captioning import JsonLines, Task, TextFiles

_EXCLUSIVE = (
    ("preset", "prompt"),
    ("out", "jsonl"),
    ("extension", "jsonl"),
    ("append", "jsonl"),
    ("append", "overwrite"),
)


def _place(given: str) -> tuple[Path, str | None]:
    """The folder, and the name of one file or page in it if that was given."""
    from mllama_gguf.processing.pages import page_name, split_page

    file, page = (given, None) if typed_path(given).exists() else split_page(given)
    if not (path := typed_path(file)).exists() and path.suffix:
        raise FileNotFoundError(f"There is no file or folder {file}.")
    if not path.is_file():
        return existing_folder(given), None
    if path.suffix.lower() not in SUFFIXES:
        raise NotADirectoryError(f"{file} is not a folder, and does not end in {', '.join(sorted(SUFFIXES))}.")
    return path.parent.resolve(), path.name if page is None else page_name(path.name, page)


def check_caption(args: argparse.Namespace) -> None:
    _place(args.folder)
    for first, second in _EXCLUSIVE:
        if all(getattr(args, name) not in (None, False) for name in (first, second)):
            raise ValueError(f"Give --{first} or --{second}, not both.")
    for name in ("prefix", "suffix", "begin_with", "append") if args.json_schema else ():
        if getattr(args, name):
            raise ValueError(f"--{name.replace('_', '-')} would break the JSON of --json-schema.")
    if args.workers and not args.ray:
        raise ValueError("--workers needs --ray. On one machine, a single model uses every core.")


def caption(args: argparse.Namespace) -> int:
    from mllama_gguf.apps.captioning import Captioner, Run, cluster

    folder, only = _place(args.folder)
    task = _task(args, folder)
    if args.ray and not args.dry_run:
        cluster.check_address(args.ray)
    with writing_files(), closing(_output(args, task)) as output:
        run = Run(folder, output, args.overwrite, args.report and typed_path(args.report), only)
        if args.dry_run:
            for line in run.plan():
                show(line)
            return int(bool(run.failures))
        with running_the_model():
            if args.ray:
                run.caption(partial(cluster.caption_on_cluster, task, args.ray, args.workers), args.batch_size)
            else:
                run.caption(lambda batches: Captioner(task).caption(batches), args.batch_size)
        run.write_report()
    show(run.summary())
    return int(bool(run.failures))


def _task(args: argparse.Namespace, folder: Path) -> "Task":
    from mllama_gguf.apps.captioning import Task
    from mllama_gguf.apps.captioning.prompts import PRESETS, Template

    preset = None if args.prompt is not None else args.preset or "caption"
    sources = ["projector"] if args.draft == "lookup" else ["projector", "draft"]
    defaults = {"temperature": 0} | ({"max_new_tokens": args.max_length} if preset == "ocr" else {})
    return Task(
        source=_for_any_directory(args.source),
        loading={
            name: _for_any_directory(value) if name in sources else value
            for name, value in loading(args, *LOADING).items()
        },
        lora=_for_any_directory(args.lora, may_be_a_folder=True),
        lora_scale=lora_scale(args),
        compile=args.compile,
        folder=folder,
        template=Template(PRESETS[preset] if preset else args.prompt, args.tags_extension),
        system=args.system,
        template_variables=args.chat_template_kwargs,
        sampling=defaults | sampling(args),
        seed=args.seed,
        prefix=args.prefix,
        suffix=args.suffix,
        beginning=args.begin_with.strip(),  # The next word's token brings its own space.
        banned=args.ban,
        # Trainers read only the first line.
        one_line=(args.one_line or preset in ("caption", "tags")) and args.json_schema is None,
        # People set a limit to get short captions, but never to get half a page.
        keeps_cut_off=args.max_new_tokens is not None and preset != "ocr",
    )


def _output(args: argparse.Namespace, task: "Task") -> "TextFiles | JsonLines":
    from mllama_gguf.apps.captioning import AppendedFiles, JsonLines, TextFiles

    if args.jsonl is not None:
        return JsonLines(typed_path(args.jsonl), task.folder, dry=args.dry_run)
    folder, extension = real_path(typed_path(args.out or task.folder)), args.extension or ".txt"
    if args.append:
        return AppendedFiles(folder, extension, task, as_tags=args.preset == "tags")
    tags = args.tags_extension if task.template.reads_tags else None
    return TextFiles(folder, task.folder, extension, tags, overwrite=args.overwrite)


def _for_any_directory(source: Any, *, may_be_a_folder: bool = False) -> Any:
    """A worker starts in another directory than this one."""
    is_there = os.path.exists if may_be_a_folder else os.path.isfile
    return str(Path(source).absolute()) if source and is_there(source) else source
