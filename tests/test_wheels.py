"""The check of `make wheels`, on the wheels that it built. The kernels' own tests run their libraries."""

import zipfile

import pytest

import wheels
from support.driver import wheel_for

pytestmark = pytest.mark.slow
X86, ARM, WINDOWS, MAC = wheels.PLATFORMS


def with_library(name, data, folder):
    """The wheel for `name`, with another library or none."""
    with zipfile.ZipFile(wheel_for(name)) as sound, zipfile.ZipFile(folder / wheel_for(name).name, "w") as changed:
        for file in sound.namelist():
            if content := data if "/_kernels" in file else sound.read(file):
                changed.writestr(file, content)
    return folder / wheel_for(name).name


def library_of(name):
    return zipfile.ZipFile(wheel_for(name)).read(f"mllama_gguf/quant/{wheels.PLATFORMS[name].file}")


@pytest.mark.parametrize("name", wheels.PLATFORMS)
def test_a_wheel_passes_for_its_own_platform_alone(name):
    assert [other for other in wheels.PLATFORMS if not list(wheels.faults(wheel_for(name), other))] == [name]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (X86, lambda _: None, "holds []"),
        (MAC, lambda _: library_of(ARM), "is ELF AARCH64"),
        (ARM, lambda data: data.replace(b"libc.so.6", b"libz.so.1"), "imports ['libz.so.1']"),
        (ARM, lambda data: data.replace(b"GLIBC_2.17", b"GLIBC_2.34"), "version (2, 34)"),
        (WINDOWS, lambda data: data.replace(b"KERNEL32.dll", b"msvcp140.dll"), "imports ['msvcp140.dll']"),
        (WINDOWS, lambda data: data.replace(b"mllama_read", b"mllama_reed"), "not export ['mllama_read']"),
    ],
)
def test_a_faulty_library_is_named(tmp_path, name, change, message):
    wheel = with_library(name, change(library_of(name)), tmp_path)
    assert message in " ".join(wheels.faults(wheel, name))
