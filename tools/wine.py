"""Windows' Python under Wine, with the package installed from its wheel.

    python tools/wine.py setup WHEEL     # Into .wine/. It needs 64-bit Wine and micromamba.
    python tools/wine.py run ARGUMENT... # That Python, in the current directory.

Wine shows Linux's files as the drive Z:. Zig cannot make its cache under Wine 8, so nothing is built there.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / ".wine"
PYTHON = HOME / "python"
# At the versions that the tests run with on Linux, so that only the system differs.
PACKAGES = "torch diffusers ollama openai hypothesis jsonschema pexpect pypdfium2 pytest pytest-xdist"
# Only pytest is shown these. diffusers imports them wherever it finds them, which doubles the time to start a command.
REFERENCES = "transformers peft"

# Extensions written in Rust import this function, which Wine has only from 8.9 on.
_PROCESS_PRNG = """
unsigned char SystemFunction036(void* buffer, unsigned long size);
__declspec(dllexport) int ProcessPrng(void* buffer, unsigned long long size) { return SystemFunction036(buffer, size); }
"""


def _program(*names: str) -> str:
    """Debian keeps wine64 off the PATH, behind a script that asks for 32-bit support."""
    for name in names:
        if found := shutil.which(name, path=f"/usr/lib/wine{os.pathsep}{os.environ.get('PATH', '')}"):
            return found
    raise SystemExit(f"This needs {names[-1]} on the PATH.")


def command(*arguments: object) -> list[str]:
    return [_program("wine64", "wine"), str(PYTHON / "python.exe"), *map(str, arguments)]


def environment() -> dict[str, str]:
    own = {
        "WINEPREFIX": str(HOME / "prefix"),
        "WINEDEBUG": "-all",
        # No download of Mono or Gecko, no debugger's window, no menu entries, and Microsoft's own C runtime.
        # No mount manager either: every `stat` would ask it for the volume, which is a third of the time to import.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe,winemenubuilder.exe,mountmgr.sys=;ucrtbase=n,b",
        "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine says that it made a link, and makes none.
        "KMP_AFFINITY": "disabled",  # Intel's OpenMP asks for a topology that Wine does not give.
        "LC_ALL": "C.UTF-8",  # How Wine spells the names of files on Linux. Windows' code page stays 1252.
        "PYTHONSAFEPATH": "1",  # Import the wheel, and not the tree that may be the current directory.
    }
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | own


def run(*arguments: object) -> int:
    """Python cannot start under Wine unless its streams are pipes or a terminal."""
    if sys.stdout.isatty():
        return subprocess.run(command(*arguments), env=environment()).returncode
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command(*arguments), env=environment(), **streams) as process:
        process.stdin.close()
        while data := process.stdout.read1():
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
    return process.returncode


def setup(wheel: Path) -> None:
    def linux(*words: object) -> None:
        subprocess.run(list(map(str, words)), check=True)

    def pinned(names: str) -> list[str]:
        return [f"{name}=={Version(version(name)).public}" for name in names.split()]

    _program("wine64", "wine")
    if not (PYTHON / "bcryptprimitives.dll").exists():
        shutil.rmtree(PYTHON, ignore_errors=True)
        conda = "--quiet", "--yes", "--platform", "win-64", "--override-channels", "--channel", "conda-forge"
        linux(_program("micromamba"), "create", *conda, "--prefix", PYTHON, "python=3.11", "pip")
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "bcryptprimitives.c")).write_text(_PROCESS_PRNG)
            zig = sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-O3", "-s", "-shared"
            linux(*zig, source, "-ladvapi32", "-o", source.with_suffix(".dll"))
            shutil.copy(source.with_suffix(".dll"), PYTHON)

    # Unlike pip, uv can resolve for another platform. Under Wine, compiling the bytecode would take minutes.
    target = "--python-platform", "x86_64-pc-windows-msvc", "--python-version", "3.11", "--compile-bytecode"
    wanted = "-r", ROOT / "pyproject.toml", "--extra", "serve", "pip"
    uv = sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable
    linux(*uv, *target, "--target", PYTHON / "Lib" / "site-packages", *wanted, *pinned(PACKAGES))
    linux(*uv, *target, "--target", HOME / "references", "--no-deps", *pinned(REFERENCES))
    pip = "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--force-reinstall", "--no-warn-script-location"
    if run(*pip, f"Z:{wheel.resolve()}"):
        raise SystemExit(f"Windows' pip cannot install {wheel}.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["setup", wheel]:
            setup(Path(wheel))
        case ["run", *arguments]:
            raise SystemExit(run(*arguments))
        case _:
            raise SystemExit(__doc__)
