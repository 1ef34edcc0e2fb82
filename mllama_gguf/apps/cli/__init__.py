"""The `mllama-gguf` command. It imports torch only once the arguments are known to be good."""

import os
import sys
import warnings
from collections.abc import Sequence

from mllama_gguf.apps.cli import startup, streams
from mllama_gguf.apps.cli.arguments import parse
from mllama_gguf.apps.cli.messages import MISTAKES, describe


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    streams.say(f"mllama-gguf: warning: {message}")


def main(argv: Sequence[str] | None = None) -> int:
    streams.prepare()
    args = parse(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            args.check(args)
            if argv is None:
                startup.import_libraries()
            return args.run(args) or 0
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except MISTAKES as error:
        streams.say(f"mllama-gguf: error: {describe(error)}")
        return 1
