"""The benchmarks' harness. No test here judges a time."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import pytest

from harness import ROOT, Python, Samples, Worker, alternate, at_least, at_most, equal, import_from, main, report, run


def test_sides_take_turns_in_an_order_that_reverses():
    calls = []

    def side(name, case):
        calls.append(name)
        return name * case

    assert alternate({name: partial(side, name) for name in "ab"}, [1, 2, 3]) == {
        "a": ["a", "aa", "aaa"],
        "b": ["b", "bb", "bbb"],
    }
    assert "".join(calls) == "abbaab"


def test_a_ratio_is_the_median_of_the_rounds_ratios():
    assert float(Samples([2, 30, 8]) / Samples([1, 10, 16])) == 2  # The ratio of the medians is 0.8.


@pytest.mark.parametrize(
    ("cell", "status"),
    [
        (at_least(Samples([0.5, 0.97, 1.0]), 0.97), 0),
        (at_least(Samples([0.5, 0.96, 9.0]), 0.97), 1),
        (at_least(float("nan"), 0), 1),
        (at_least(0, None), 0),
        (at_most(0, 0), 0),
        (at_most(1, 0), 1),
        (equal(2, 1), 1),
    ],
)
def test_a_miss_in_any_row_is_the_exit_status(cell, status, capsys):
    assert report([{"a": cell}, {"b": equal(1, 1)}]) == status
    assert ("MISSED" in capsys.readouterr().out) == status


def test_tables_are_printed_as_far_as_a_failing_benchmark_got(capsys):
    def rows():
        yield {"Type": "Q4_K", "ms": Samples([1.0, 2.345, 1500.0])}
        yield {"Type": "F16", "ms": None}
        yield {"Gain": at_least(1.5, 2)}
        raise OSError

    with pytest.raises(OSError):
        report(rows())
    assert capsys.readouterr().out.splitlines() == [
        "| Type | ms                |",
        "| ---- | ----------------- |",
        "| Q4_K | 2.35 (1 to 1,500) |",
        "| F16  |                   |",
        "",
        "| Gain                     |",
        "| ------------------------ |",
        "| 1.5 [at least 2: MISSED] |",
        "",
    ]


def test_a_signature_is_the_command_line(monkeypatch):
    given = []

    def other():
        """Another."""

    def one_layer(
        file: Path, *, types: Sequence[Literal["a", "b"]] = ("a",), size: int | None = None, fast: bool = False
    ):
        """A layer."""
        given.append((file, types, size, fast))
        yield from ()

    for flags in "", "--types b a --types b --size 3 --fast":
        monkeypatch.setattr(sys, "argv", ["benchmark", "one-layer", "x.gguf", *flags.split()])
        assert main(other, one_layer) == 0
    assert given == [(Path("x.gguf"), ("a",), None, False), (Path("x.gguf"), ["b", "a", "b"], 3, True)]


def test_a_worker_has_its_own_checkout_and_keeps_its_state(tmp_path, monkeypatch, capsys):
    (package := tmp_path / "checkout" / "mllama_gguf").mkdir(parents=True)
    (package / "__init__.py").write_text("calls = []")
    (tmp_path / "counted_calls.py").write_text("""
def count(path):
    import mllama_gguf
    print("noise", end="")
    mllama_gguf.calls.append(path)
    return mllama_gguf.calls
""")
    monkeypatch.syspath_prepend(tmp_path)
    count = import_from(tmp_path, "counted_calls").count
    with Worker(Python.at(package.parent)) as worker:
        assert [worker(count, Path("a")), worker(count, "b")] == [["a"], ["a", "b"]]
        with pytest.raises(SystemExit, match="ended in count"):
            worker(count)
    assert "TypeError" in capsys.readouterr().err


def test_a_folder_without_the_package_is_no_checkout(tmp_path):
    with pytest.raises(SystemExit, match="neither an interpreter nor a folder"):
        Python.at(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="Memory is read as Linux reports it.")
def test_a_command_gives_its_output_and_the_memory_of_its_children():
    child = "import time; held = b'x' * 10**8; time.sleep(1); print('done')"
    done = run(
        sys.executable, "-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])", poll=0.02
    )
    assert done.stdout == "done\n"
    assert done.peak.resident >= done.peak.private > 10**8
    with pytest.raises(SystemExit, match="exited with 1:\nthe cause"):
        run(sys.executable, "-c", "raise SystemExit('the cause')")


@pytest.mark.skipif(sys.platform != "linux", reason="Memory is read as Linux reports it.")
@pytest.mark.parametrize(
    ("answer", "seconds", "warning", "misses"),
    [("A cat.", 1, "", 0), ("A dog.", 1, "", 1), ("A cat.", 1.1, "", 1), ("A cat.", 1, "warning: slow\n", 1)],
)
def test_a_slower_tree_another_answer_and_a_warning_each_miss(answer, seconds, warning, misses, tmp_path, monkeypatch):
    against_release = import_from(ROOT / "benchmarks", "against_release")
    for name, (text, first, more) in {"new": (answer, seconds, warning), "old": ("A cat.", 1, "warning\n")}.items():
        (package := tmp_path / name / "mllama_gguf").mkdir(parents=True)
        figures = f"{more}9 prompt tokens, 5 new; first token in {first:.2f} s, 4.00 tokens/s, 1.00 GB/s"
        (package / "__init__.py").touch()
        stay = "import sys, time; time.sleep(0.6)"  # Until its memory has been read, every half second.
        (package / "__main__.py").write_text(f"{stay}; print({text!r}); print({figures!r}, file=sys.stderr)")
    monkeypatch.setattr(against_release, "ROOT", tmp_path / "new")
    (model := tmp_path / "model.gguf").touch()
    rows = against_release.against_release(model, Path(os.devnull), release=tmp_path / "old", rounds=1)
    cells = [cell for row in rows if row.get("") != "The whole process, s" for cell in row.values()]
    assert sum(not getattr(cell, "met", True) for cell in cells) == misses
