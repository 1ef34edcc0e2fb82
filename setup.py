"""Builds the CPU kernels: a plain C++ library that ctypes loads, so it needs neither torch nor Python to build."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("mllama_gguf/quant/csrc")

setup(
    ext_modules=[
        Extension(
            "mllama_gguf.quant._kernels",
            sources=sorted(source.as_posix() for source in SOURCES.glob("*.cpp")),
            depends=[header.as_posix() for header in SOURCES.glob("*.h")],
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off"],
            py_limited_api=True,
            optional=True,  # Without a compiler the package still installs, and warns when it loads a model.
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
