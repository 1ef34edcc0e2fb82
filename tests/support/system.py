"""What tests need of the operating system, where Windows differs."""

import ctypes
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
windows_only = pytest.mark.skipif(not WINDOWS, reason="needs Windows: `make windows` runs it under Wine")
posix_only = pytest.mark.skipif(WINDOWS, reason="Windows has no such thing")


def _makes_links():
    """Windows wants a privilege for it, and Wine only pretends."""
    with tempfile.TemporaryDirectory() as folder:
        with suppress(OSError):
            Path(folder, "link").symlink_to("target")
        return Path(folder, "link").is_symlink()


MAKES_LINKS = _makes_links()
needs_links = pytest.mark.skipif(not MAKES_LINKS, reason="cannot make symbolic links")


def links_to(target, path):
    """A list of one new link, or of none where there can be none."""
    if MAKES_LINKS:
        path.symlink_to(target)
    return [path] * MAKES_LINKS


def set_home(monkeypatch, folder):
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", str(folder))


def heed_ctrl_c():
    """For `preexec_fn`. Children of a shell's background job are born ignoring it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


# Keywords of Popen for `press_ctrl_c`. On Windows it reaches all who share a console, so the child gets its own.
INTERRUPTIBLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"preexec_fn": heed_ctrl_c}
_PRESS_IN_ITS_CONSOLE = """
import ctypes, sys
system = ctypes.windll.kernel32
system.FreeConsole()
assert system.AttachConsole(int(sys.argv[1]))
assert system.SetConsoleCtrlHandler(None, True) and system.GenerateConsoleCtrlEvent(0, 0)
"""


def press_ctrl_c(process):
    if WINDOWS:
        subprocess.run([sys.executable, "-c", _PRESS_IN_ITS_CONSOLE, str(process.pid)], check=True, capture_output=True)
    else:
        process.send_signal(signal.SIGINT)


def remove(path):
    """Free a file's name at once. Windows would keep it for as long as the file is mapped."""
    path.rename(path.with_name(f".removed-{secrets.token_hex(8)}")).unlink()
