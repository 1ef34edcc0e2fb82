"""Runs that are interrupted, killed or forked."""

import errno
import itertools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from mllama_gguf import MllamaPipeline, convert_checkpoint, export_programs
from mllama_gguf.loaders import atomic
from support import logits, tiny
from support.system import posix_only


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_stops_between_two_renames_never_mixes_two_models(load, tmp_path, killed):
    old, new, renaming = load(max_length=11), load(max_length=22), os.replace
    for weight in new.model.output_norm.weight, new.model.blk[0].attn_norm.weight, new.model.v.post_ln.weight:
        weight.neg_()
    for stop in itertools.count():
        old.save_pretrained(tmp_path, max_shard_size="500KB")
        assert not list(tmp_path.rglob(".*"))
        before, calls = files(tmp_path), itertools.count()

        def rename(*args, stop=stop, calls=calls):
            if (call := next(calls)) == stop or (killed and call > stop):  # After a kill, nothing is put back.
                raise KeyboardInterrupt
            renaming(*args)

        try:
            with mock.patch("os.replace", rename):
                new.save_pretrained(tmp_path, max_shard_size="500KB")
            break
        except KeyboardInterrupt:
            if killed and stop:
                with pytest.raises((OSError, ValueError)):
                    MllamaPipeline.from_pretrained(tmp_path)
                assert set(before.values()) <= set(files(tmp_path).values())
            else:
                assert files(tmp_path) == before
    assert stop >= 8
    assert torch.equal(logits(MllamaPipeline.from_pretrained(tmp_path, device="cpu")), logits(new))


HOLDING = """
import pathlib, sys, types
package = sys.modules["mllama_gguf.loaders"] = types.ModuleType("loaders")  # Without torch.
package.__path__ = [sys.argv[1]]
from mllama_gguf.loaders.atomic import staging
with staging(pathlib.Path(sys.argv[2])) as stage:
    (stage / "model").write_text("Half")
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("job", ["convert", "save", "export"])
def test_a_later_run_removes_what_a_dead_one_left_and_no_more(load, tmp_path, job):
    def run():
        if job == "convert":
            convert_checkpoint(tiny.F16, tmp_path / "m.gguf", overwrite=True)
        elif job == "save":
            load().save_pretrained(tmp_path)
        else:
            with mock.patch("mllama_gguf.export.write"):
                export_programs(tiny.F16, tmp_path, prompt="Hi")

    command = [sys.executable, "-c", HOLDING, Path(atomic.__file__).parent, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        if job == "export":
            with pytest.raises(FileExistsError):
                run()
        else:
            run()
        assert next(tmp_path.glob(".writing-*/model")).read_text() == "Half"
        other.kill()
    run()
    assert not list(tmp_path.glob(".*"))
    (tmp_path / ".writing-projects" / "novel").mkdir(parents=True)
    atomic.sweep(tmp_path)
    assert (tmp_path / ".writing-projects" / "novel").exists()


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "lock_descriptor", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    with atomic.replacing(tmp_path / "notes") as file:
        atomic.sweep(tmp_path)
        file.write(b"Whole")
    assert files(tmp_path) == {tmp_path / "notes": b"Whole"}
    assert not list(tmp_path.glob(".*"))


FORKING = """
import os, signal, sys, threading, torch
from mllama_gguf import MllamaPipeline
torch.set_num_threads(2)
pipe = MllamaPipeline.from_single_file("demo", device="cpu")
def ask(): return pipe("What is in this image?", sys.argv[1], temperature=0).texts[0]
ask(), pipe.reset(), torch.ones(1 << 22).exp()
inside, go = threading.Event(), threading.Event()
hook = pipe.model.register_forward_pre_hook(lambda *_: (inside.set(), go.wait()) and None)
(thread := threading.Thread(target=ask)).start()
inside.wait(), hook.remove()
if not os.fork():
    signal.alarm(60)
    print(ask(), flush=True)
    os._exit(0)
os.wait(), go.set()
"""


@posix_only
def test_a_fork_while_another_thread_generates():
    image = Path(__file__).parents[1] / "examples" / "red-circle.png"
    run = subprocess.run([sys.executable, "-c", FORKING, image], capture_output=True, text=True, check=True)
    assert run.stdout == "A red circle.\n"
    assert "forked after generating runs on one thread" in run.stderr
