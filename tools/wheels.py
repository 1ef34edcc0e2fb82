"""Build a wheel for each platform on one Linux machine, and check its tags and what its library imports.

    python tools/wheels.py [--out dist] [PLATFORM ...]

The wheels are built from a source distribution, so nothing that an earlier build left in the tree gets into one.
They use Zig's Clang.
"""

import argparse
import re
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from email.parser import BytesParser
from pathlib import Path
from typing import NamedTuple

import lief
from build import ProjectBuilder
from pyproject_hooks import quiet_subprocess_runner

ROOT = Path(__file__).parents[1]
PYTHON_TAG = "cp311-abi3"
_SETUP = "init interface_version kernels read release_memory supports"
_KERNELS = "attend cross_attention_layer expand int8_attention int8_linear linear quantize self_attention_layer"
EXPORTS = {f"mllama_{name}" for name in f"{_SETUP} {_KERNELS}".split()}


class Library(NamedTuple):
    processor: str
    imports: set[str]  # Libraries.
    exports: set[str]
    oldest_system: tuple[int, ...]  # The version of glibc, Windows or macOS that it needs.


class Platform(NamedTuple):
    file: str
    processor: str
    may_import: str  # A pattern for the libraries that every such system has.
    oldest_system: tuple[int, ...]
    exports: set[str] = EXPORTS


_GLIBC = r"lib(c|m)\.so\.6|libpthread\.so\.0|libdl\.so\.2"
_UCRT = r"kernel32\.dll|api-ms-win-crt-\w+-l1-1-0\.dll"
PLATFORMS = {
    "manylinux_2_28_x86_64": Platform("_kernels.abi3.so", "ELF X86_64", _GLIBC, (2, 28)),
    "manylinux_2_28_aarch64": Platform("_kernels.abi3.so", "ELF AARCH64", _GLIBC, (2, 28)),
    "win_amd64": Platform("_kernels.pyd", "PE AMD64", _UCRT, (10, 0), EXPORTS | {"mllama_watch", "mllama_unwatch"}),
    "macosx_11_0_arm64": Platform("_kernels.abi3.so", "Mach-O ARM64", r"/usr/lib/libSystem\.B\.dylib", (11, 0, 0)),
}


def read_library(data: bytes) -> Library:
    lief.logging.disable()  # It remarks on parts of the macOS library that are not checked here.
    binary = lief.parse(data)
    exports = {function.name for function in binary.exported_functions}
    if isinstance(binary, lief.ELF.Binary):
        versions = [entry.name for need in binary.symbols_version_requirement for entry in need.get_auxiliary_symbols()]
        glibc = max(tuple(map(int, re.findall(r"\d+", name))) for name in versions)
        return Library(f"ELF {binary.header.machine_type.name}", set(binary.libraries), exports, glibc)
    if isinstance(binary, lief.PE.Binary):
        windows = binary.optional_header.major_subsystem_version, binary.optional_header.minor_subsystem_version
        return Library(f"PE {binary.header.machine.name}", set(map(str.lower, binary.libraries)), exports, windows)
    loaded = {each.name for each in binary.libraries if each.command != lief.MachO.LoadCommand.TYPE.ID_DYLIB}
    processor = f"Mach-O {binary.header.cpu_type.name}" + ", unsigned" * (not binary.has_code_signature)
    return Library(processor, loaded, {name.removeprefix("_") for name in exports}, tuple(binary.build_version.minos))


def faults(wheel: Path, name: str) -> Iterator[str]:
    """What keeps a wheel from being one for the platform `name`."""
    platform, tag = PLATFORMS[name], f"{PYTHON_TAG}-{name}"
    with zipfile.ZipFile(wheel) as archive:
        (record,) = (file for file in archive.namelist() if file.endswith(".dist-info/WHEEL"))
        tags = BytesParser().parsebytes(archive.read(record)).get_all("Tag")
        if tags != [tag] or not wheel.name.endswith(f"-{tag}.whl"):
            yield f"its name and its tags {tags} should both say {tag}"
        built = [file for file in archive.namelist() if "/_kernels" in file]
        if built != [f"mllama_gguf/quant/{platform.file}"]:
            yield f"it should hold {platform.file} alone, and holds {built}"
            return
        library = read_library(archive.read(built[0]))
    if library.processor != platform.processor:
        yield f"its library is {library.processor}, not {platform.processor}"
    if foreign := sorted(each for each in library.imports if not re.fullmatch(platform.may_import, each)):
        yield f"its library imports {foreign}, which a system may lack"
    if missing := sorted(platform.exports - library.exports):
        yield f"its library does not export {missing}"
    if library.oldest_system > platform.oldest_system:
        yield f"its library needs the system's version {library.oldest_system}, past {platform.oldest_system}"


def _build(source: Path, kind: str, out: Path, *options: str) -> Path:
    builder = ProjectBuilder(source, runner=quiet_subprocess_runner)
    return Path(builder.build(kind, out, {"--build-option": list(options)}))


def build(name: str, sdist: Path, out: Path) -> Path:
    """The wheel reaches `out` only once it has passed its checks."""
    with tempfile.TemporaryDirectory(dir=out, prefix=".building-") as folder, tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
        (source,) = Path(folder).iterdir()
        wheel = _build(source, "wheel", Path(folder), f"--plat-name={name}")
        if found := list(faults(wheel, name)):
            raise SystemExit(f"{wheel.name}: {'; '.join(found)}.")
        return wheel.replace(out / wheel.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("platforms", nargs="*", metavar="PLATFORM", help=f"by default all: {', '.join(PLATFORMS)}")
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    args = parser.parse_args()
    if unknown := sorted(set(args.platforms) - PLATFORMS.keys()):
        parser.error(f"{unknown[0]} is not one of {', '.join(PLATFORMS)}")
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        sdist = _build(ROOT, "sdist", Path(folder))
        for name in args.platforms or PLATFORMS:
            print(f"Built and checked {build(name, sdist, args.out.resolve())}", flush=True)


if __name__ == "__main__":
    main()
