"""What a target does."""

from abc import ABC, abstractmethod
from pathlib import Path

from torch.export import ExportedProgram

from mllama_gguf.export.driver import Call
from mllama_gguf.export.manifest import Manifest
from mllama_gguf.export.programs import Program


class Target(ABC):
    runs_our_kernels = True

    def check_tools(self) -> None:  # noqa: B027
        """Raise if something that writing needs is not installed."""

    @abstractmethod
    def add(self, folder: Path, program: Program, traced: ExportedProgram) -> str:
        """Take one program, and return the name of the file that it goes into."""

    def finish(self, folder: Path, manifest: Manifest) -> None:  # noqa: B027
        """Write what needs all the programs, and add the target's own keys to the manifest."""

    @abstractmethod
    def load(self, folder: Path, manifest: Manifest) -> Call:
        """The programs, from the files alone, for one generation."""
