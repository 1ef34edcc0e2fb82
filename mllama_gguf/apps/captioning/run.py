"""One pass over a folder: which images need a caption, and what became of each."""

import errno
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from mllama_gguf.apps.captioning.images import find, is_document
from mllama_gguf.apps.captioning.json_lines import JsonLines
from mllama_gguf.apps.captioning.outcome import Outcome, cause, listed
from mllama_gguf.apps.captioning.report import check_report, write_report
from mllama_gguf.apps.captioning.text_files import TextFiles
from mllama_gguf.errors import InputError, warn_of_loss
from mllama_gguf.processing.pages import page_name, split_page
from mllama_gguf.processing.pdf import PDF_EXTRA
from mllama_gguf.processing.suffixes import SUFFIXES
from mllama_gguf.terminal import printable

Output = TextFiles | JsonLines  # It is the only record of progress, so a run can resume after any kind of stop.
Work = Callable[[Iterator[Sequence[str]]], Generator[list[Outcome], None, None]]  # Captions batches of names.

_PER_FILE_ERRORS = errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EILSEQ
_PER_FOLDER_ERRORS = errno.EACCES, errno.EPERM, errno.EROFS
_UNREAD_SHOWN = 5  # Names in the summary.


class Run:
    def __init__(self, folder: Path, output: Output, overwrite: bool, report: Path | None, only: str | None) -> None:
        """Looks through the folder, or `only` that file or page, so that what is wrong is known before loading."""
        self._only = only
        self._folder, self._output, self._overwrite, self._report = folder, output, overwrite, report
        self.failures: dict[str, Outcome] = {}
        self._cut_off: dict[str, None] = {}  # In their order.
        self._unread: list[str] = []
        self._directories: set[str] = set()
        self._written = self._empty = 0
        self._counts, last_pages = Counter[str](), dict[str, int]()
        for name, state in self._scan(self._unread.append):
            self._counts[state] += 1
            self._directories.add(name.rpartition("/")[0])
            file, page = split_page(name)
            if overwrite and is_document(file) and (page or state != "failed"):
                last_pages[file] = page or 1
        if only is None or split_page(only)[1] is None:
            self._warn_of_stale_pages(last_pages)
        if not self._counts:
            raise FileNotFoundError(
                f"{folder} holds no image: no name ends in {', '.join(sorted(SUFFIXES))}.{self._left_out()}"
            )
        if report is not None:
            check_report(report, self._counts.total())

    def _scan(self, unread: Callable[[str], object] = lambda _: None) -> Iterator[tuple[str, str]]:
        for image in find(self._folder, self._only, unread):
            if error := image.error or self._output.conflict(image):
                self._fail(Outcome(image.name, error=error))
                yield image.name, "failed"
            else:
                yield image.name, "kept" if not self._overwrite and self._output.has(image.name) else "wanted"

    def _warn_of_stale_pages(self, last_pages: dict[str, int]) -> None:
        """A document may have got shorter since it was captioned."""
        stale: list[str] = []
        for file, last in last_pages.items():
            stale += itertools.takewhile(self._output.has, map(partial(page_name, file), itertools.count(last + 1)))
        if stale:
            names = listed([f"{name} in {self._output.place(name)}" for name in stale])
            warn_of_loss(f"These pages are gone, and their captions stay until you delete them: {names}.")

    def _fail(self, outcome: Outcome) -> None:
        if outcome.name not in self.failures:
            self.failures[outcome.name] = outcome
            tqdm.write(printable(f"Skipped {outcome.name}: {outcome.error}"), file=sys.stderr)

    def caption(self, work: Work, batch_size: int) -> None:
        self._output.sweep(self._directories)
        if not self._counts["wanted"]:
            return
        names = (name for name, state in self._scan() if state == "wanted")
        batches = iter(lambda: list(itertools.islice(names, batch_size)), [])
        with (
            closing(work(batches)) as done,
            tqdm(total=self._counts["wanted"], desc="Captioning", unit=" images", smoothing=0.05) as bar,
        ):
            for outcomes in done:
                for outcome in outcomes:
                    self._record(outcome)
                bar.update(len(outcomes))

    def _record(self, outcome: Outcome) -> None:
        if outcome.error is not None:
            self._fail(outcome)
            return
        try:
            if not self._output.write(outcome):
                return
        except (InputError, OSError) as error:
            skippable = _PER_FILE_ERRORS + _PER_FOLDER_ERRORS * isinstance(self._output, TextFiles)
            if isinstance(error, OSError) and error.errno not in skippable:
                raise  # A full disk would fail the rest too, each after the model's work.
            self._fail(Outcome(outcome.name, error=cause(error, self._folder / outcome.name)))
            return
        self._written += 1
        self._empty += outcome.empty
        if outcome.finish_reason == "length":
            self._cut_off[outcome.name] = None

    def summary(self) -> str:
        kept = max(self._counts.total() - self._written - len(self.failures), 0)  # Another run may have added some.
        counts = f"{self._written:,} captioned, {kept:,} had a caption, {len(self.failures):,} skipped."
        counts += f" The model's answer was empty for {self._empty:,}." * bool(self._empty)
        if self._cut_off:
            names = listed(self._cut_off)
            counts += f" {len(self._cut_off):,} cut off by --max-new-tokens or --max-length: {names}."
        return counts + self._left_out()

    def _left_out(self) -> str:
        if not self._unread:
            return ""
        hint = f" For PDFs, {PDF_EXTRA}" * any(name.lower().endswith(".pdf") for name in self._unread)
        return f" Left out, as kinds of file that are not read: {listed(self._unread, _UNREAD_SHOWN)}.{hint}"

    def plan(self) -> Iterator[str]:
        """What `caption` would do, in lines."""
        for name, state in self._scan():
            if state == "wanted":
                again = " again" * self._output.has(name)
                yield printable(f"Would caption {name}{again}, into {self._output.place(name)}")
        counts = (self._counts[state] for state in ("wanted", "kept", "failed"))
        yield (
            "{:,} to caption, {:,} have a caption, {:,} skipped. Nothing was written.".format(*counts)
            + self._left_out()
        )

    def write_report(self) -> None:
        if self._report is not None:
            total = self._counts.total() - len(self.failures)
            with tqdm(self._captions(), total=total, desc="Report", unit=" images", delay=2) as captions:
                write_report(self._report, self._folder, self.summary(), self.failures.values(), captions)

    def _captions(self) -> Iterator[Outcome]:
        for name, *_ in find(self._folder, self._only):
            if name not in self.failures and self._output.has(name):
                try:
                    yield Outcome(name, self._output.read(name), "length" if name in self._cut_off else None)
                except OSError as error:
                    yield Outcome(name, f"({cause(error, self._folder / name)})")
