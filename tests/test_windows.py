"""What is particular to Windows. `make windows` runs this under Wine."""

import ctypes
import gc
import json
import shutil
import socket
import stat
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch

from mllama_gguf import MllamaPipeline, convert_checkpoint
from mllama_gguf.apps.captioning.images import find
from mllama_gguf.apps.cli import main
from mllama_gguf.apps.cli.chat import split_source
from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.apps.serving.images import Access
from mllama_gguf.apps.serving.sockets import MAX_WINDOWS_CONNECTIONS, listen
from mllama_gguf.loaders import atomic
from mllama_gguf.quant import library
from support import logits, tiny
from support.scenes import QUESTION, scene
from support.store import add_model
from support.system import windows_only

pytestmark = [windows_only, pytest.mark.filterwarnings("error::UserWarning")]

FREE, READ_ONLY = 1, 2  # The protections of pages.


def protection(address):
    information = (ctypes.c_uint32 * 12)()  # MEMORY_BASIC_INFORMATION
    assert ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), information, ctypes.sizeof(information))
    return information[9]


def test_the_wheel_has_kernels_for_all_that_torch_finds_here():
    assert "site-packages" in library._library()._name
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        assert library.instruction_set() in ("avx2", "avx_vnni", "vnni")


def test_only_what_is_written_can_count_against_the_commit_limit(load, tmp_path):
    path = Path(shutil.copy(tiny.Q4_K_M, tmp_path))
    pipe = load(path)
    logits(pipe)
    weights = sorted((weight for weight in pipe.model.parameters() if weight.ndim == 2), key=torch.Tensor.data_ptr)
    first, last = weights[0], weights[-1]
    addresses = first.data_ptr(), last.data_ptr()
    assert list(map(protection, addresses)) == [READ_ONLY, READ_ONLY]
    last.zero_()
    assert not last.any()
    assert protection(addresses[0]) == READ_ONLY != protection(addresses[1])

    pipe.model.load_state_dict(load(tiny.Q4_K_M).model.state_dict())  # On several threads.
    assert torch.equal(logits(pipe), logits(load(tiny.Q4_K_M)))
    assert path.read_bytes() == tiny.Q4_K_M.read_bytes()
    del pipe, weights, first, last
    gc.collect()
    assert protection(addresses[0]) == FREE
    path.write_bytes(b"")  # No mapped file can be cut short.


def test_another_read_only_map_stays_read_only(tmp_path):
    program = (
        "import ctypes, mmap, sys, numpy; from mllama_gguf.loaders.memory_map import map_file\n"
        "file = open(sys.argv[1], 'rb'); ours = map_file(file); ours[-1] = 0\n"
        "theirs = numpy.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 'u1')\n"
        "print('Ours is written', flush=True); ctypes.memset(theirs.ctypes.data, 0, 1)"
    )
    run = subprocess.run([sys.executable, "-c", program, tiny.Q4_K_M], capture_output=True, text=True)
    assert run.stdout == "Ours is written\n"
    assert "access violation writing" in run.stderr


def test_without_the_library_the_whole_map_is_charged_with_a_warning(load, tiny_logits, monkeypatch):
    monkeypatch.setattr(library.View, "watch", lambda _: False)
    with pytest.warns(UserWarning, match="commit limit"):
        assert torch.equal(logits(load()), tiny_logits)


def test_ways_to_write_a_source(load, tmp_path, tiny_logits, monkeypatch):
    (folder := tmp_path / "My 模型").mkdir()
    path = shutil.copy(tiny.F16, folder / "m.gguf")
    monkeypatch.chdir(tmp_path)
    relative = "My 模型\\m.gguf"
    whole = str(path), path.as_posix(), str(path).upper(), f"\\\\?\\{path}", f'"{path}"', str(path)[2:]
    for source in *whole, relative, f".\\{relative}", tmp_path.drive + relative:
        assert torch.equal(logits(load(source)), tiny_logits), source
    assert torch.equal(logits(MllamaPipeline.from_pretrained(f"{folder}\\", device="cpu")), tiny_logits)
    for source in r"Q:\absent\m.gguf", r"org\repo", "c:/absent":
        with pytest.raises(FileNotFoundError, match="No such file"):
            load(source)


def test_ollamas_store(load, tmp_path, tiny_logits, monkeypatch):
    add_model(tmp_path / "Ollama models", "llama3.2-vision/11b", model=tiny.F16)
    monkeypatch.setenv("OLLAMA_MODELS", f'"{tmp_path}\\Ollama models\\"')
    assert torch.equal(logits(load("ollama:llama3.2-vision:11b")), tiny_logits)
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    with pytest.raises(FileNotFoundError) as caught:
        load("ollama:llama3.2-vision")
    assert f"in {tmp_path}\\.ollama\\models. No MLlama" in str(caught.value)


@pytest.mark.parametrize("form", ["{}", '"{}"', "'{}'"])
@pytest.mark.parametrize("name", ["new.png", "a b.png"])
def test_chat_keeps_backslashes(tmp_path, form, name):
    (path := tmp_path / name).touch()
    for source in str(path), f"\\\\?\\{path}":
        assert split_source(f"{form.format(source)} What's this?") == (source, "What's this?")
    assert split_source(form.format(r"C:\no\such.png")) == (r"C:\no\such.png", "")
    assert split_source(path.as_uri()) == (str(path), "")


def test_chat_from_a_pipe_of_utf_8(tmp_path):
    (path := tmp_path / "红 é.png").write_bytes(scene("red circle"))
    lines = f'\ufeff/image {path}\r\n{QUESTION}\r\n/reset\r\n"{path}" {QUESTION}\r\n'
    command = [sys.executable, "-m", "mllama_gguf", "chat", "demo", "--temperature", "0"]
    run = subprocess.run(command, input=lines.encode(), capture_output=True)
    assert (run.returncode, run.stdout) == (0, b"A red circle.\r\n" * 2)
    assert run.stderr.decode().count(f"Attached {path}") == 2
    assert b"warning" not in run.stderr


def test_converting_over_a_file_that_is_mapped(load, tmp_path, tiny_logits):
    path = Path(shutil.copy(tiny.F16, tmp_path))
    pipe = load(path)
    convert_checkpoint(path, path, type="Q8_0", overwrite=True)
    assert torch.equal(logits(pipe), tiny_logits)
    assert load(path).model.output.qtype.name == "Q8_0"
    del pipe
    gc.collect()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("held", ["new", "old"])
def test_a_file_that_another_program_holds_is_waited_for_and_never_lost(tmp_path, held):
    for name in "new", "old":
        (tmp_path / name).write_text(name)
    with (tmp_path / held).open() as file:
        with pytest.raises(PermissionError):
            atomic.replace(tmp_path / "new", tmp_path / "old")
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"new": "new", "old": "old"}
        with mock.patch("time.sleep", lambda _: file.close()):
            atomic.replace(tmp_path / "new", tmp_path / "old")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "new"}


def test_caption_skips_what_is_hidden_and_mends_a_quoted_folder(tmp_path):
    for name in "a b/shown.png", "a b/$RECYCLE.BIN/deleted.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(scene("red circle"))
    assert ctypes.windll.kernel32.SetFileAttributesW(str(tmp_path / "a b/$RECYCLE.BIN"), stat.FILE_ATTRIBUTE_HIDDEN)
    assert [found.name for found in find(tmp_path)] == ["a b/shown.png"]
    # What a shell makes of "a b\".
    assert main(["caption", "demo", f'{tmp_path}\\a b"', "--prompt", QUESTION, "--jsonl", str(tmp_path / "c")]) == 0
    assert json.loads((tmp_path / "c").read_bytes())["text"] == "A red circle."


def test_the_server_never_looks_at_another_machine(tmp_path):
    with mock.patch.object(Path, "resolve") as resolve, pytest.raises(APIError, match="not a file in a folder"):
        Access(folders=[tmp_path]).open("file:////localhost/share/a.png", lambda: None)
    resolve.assert_not_called()


def test_connections_past_the_limit_are_closed():
    with listen("127.0.0.1", 0) as listener, ExitStack() as stack:

        def accepted():
            stack.enter_context(socket.create_connection(listener.getsockname()))
            return stack.enter_context(listener.accept()[0])

        connections = [accepted() for _ in range(MAX_WINDOWS_CONNECTIONS)]
        with pytest.raises(ConnectionAbortedError):
            accepted()
        connections[0].close()
        assert accepted().fileno() != -1
