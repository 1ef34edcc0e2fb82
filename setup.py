"""Builds the CPU kernels: a plain C++ library that ctypes loads, so it needs neither torch nor Python to build.

Linux and older Macs use their own compiler. Windows, other Macs, and any wheel whose platform is named with
`--plat-name`, use Zig's Clang, which comes from PyPI with the headers of every target.
"""

import platform
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError
from setuptools.modified import newer_group

SOURCES = Path("mllama_gguf/quant/csrc")
FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-exceptions", "-fno-rtti"]
ZIG_TARGETS = {
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "win_amd64": "x86_64-windows-gnu",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
}
# Zig itself needs macOS 15, which is Darwin 24. No marker in pyproject.toml can compare that safely on other systems.
ZIG_ON_THIS_MAC = (sys.platform, platform.machine()) == ("darwin", "arm64") and int(
    platform.release().split(".")[0]
) >= 24


def compile_all(compile_one: Callable[[str], str], sources: list[str]) -> list[str]:
    """Side by side, which setuptools does only with whole extensions."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(compile_one, sources))


class BuildKernels(build_ext):
    def zig_target(self) -> str | None:
        """None where the system's compiler is used."""
        if tag := self.distribution.get_option_dict("bdist_wheel").get("plat_name"):
            return ZIG_TARGETS.get(tag[1])
        if sysconfig.get_platform() == "win-amd64":
            return ZIG_TARGETS["win_amd64"]
        return ZIG_TARGETS["macosx_11_0_arm64"] if ZIG_ON_THIS_MAC else None

    def get_ext_filename(self, fullname: str) -> str:
        if target := self.zig_target():
            return str(Path(*fullname.split("."))) + (".pyd" if "windows" in target else ".abi3.so")
        return super().get_ext_filename(fullname)

    def build_extension(self, ext: Extension) -> None:
        if target := self.zig_target():
            self.build_with_zig(ext, target)
        elif self.force or newer_group(ext.sources + ext.depends, self.get_ext_fullpath(ext.name), "newer"):
            macros = [] if self.assembles_avx_vnni() else [("NO_AVX_VNNI", None)]
            objects = compile_all(lambda source: self.compile(source, macros), ext.sources)
            self.compiler.link_shared_object(objects, self.get_ext_fullpath(ext.name), target_lang="c++")

    def compile(self, source: str, macros: list[tuple[str, None]]) -> str:
        return self.compiler.compile([source], self.build_temp, macros, extra_postargs=FLAGS)[0]

    def assembles_avx_vnni(self) -> bool:
        """binutils before 2.36 does not, and then the library has the other instruction sets."""
        probe = Path(self.build_temp, "probe.cpp")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_text('#ifdef __x86_64__\nasm("{vex} vpdpbusd %ymm0, %ymm0, %ymm0");\n#endif\n')
        try:
            return bool(self.compile(str(probe), []))
        except CompileError:
            return False

    def build_with_zig(self, ext: Extension, target: str) -> None:
        def zig(driver: str, *arguments: str | Path) -> None:
            if subprocess.run([sys.executable, "-m", "ziglang", driver, "-target", target, *arguments]).returncode:
                raise CompileError(f"Zig cannot build the kernels for {target}.")

        def compile_one(source: str) -> str:
            zig("c++", *FLAGS, "-fPIC", "-c", source, "-o", out := str(work / f"{Path(source).stem}.o"))
            return out

        work, library = Path(self.build_temp, target), Path(self.get_ext_fullpath(ext.name))
        work.mkdir(parents=True, exist_ok=True)
        objects = compile_all(compile_one, ext.sources)
        # Linked as C: the kernels call nothing in libc++, which Zig would take minutes to build.
        zig("cc", "-O3", "-s", "-shared", *objects, "-o", work / library.name)
        library.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(work / library.name), str(library))  # Without the import library that lies beside it.


setup(
    ext_modules=[
        Extension(
            "mllama_gguf.quant._kernels",
            sources=sorted(source.as_posix() for source in SOURCES.glob("*.cpp")),
            depends=[header.as_posix() for header in SOURCES.glob("*.h")],
            py_limited_api=True,
            optional=True,  # Without a compiler the package still installs, and warns when it loads a model.
        )
    ],
    setup_requires=["ziglang>=0.17,<0.18"] * ZIG_ON_THIS_MAC,
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
