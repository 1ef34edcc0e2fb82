"""A conversation in the terminal."""

import difflib
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from mllama_gguf.apps.cli.messages import MISTAKES, describe, running_the_model, show_figures, with_progress
from mllama_gguf.apps.cli.streams import say, show
from mllama_gguf.apps.cli.typed_paths import dropped_images, is_there, leading_path, split_source
from mllama_gguf.errors import LimitError, warn_once
from mllama_gguf.paths import typed_path
from mllama_gguf.pipeline import MllamaPipeline, client_of
from mllama_gguf.processing.prompt import TiledImage

_WINDOWS = sys.platform == "win32"
_END_OF_INPUT = "Ctrl-Z and Enter" if _WINDOWS else "Ctrl-D"

HELP = f"""\
/image PATH_OR_URL [TEXT]  attach an image to the next message, or to TEXT
/system [TEXT]             show or set the system message; /system "" removes it
/reset                     start again, with the same system message
/exit                      leave, as with {_END_OF_INPUT}
A file that is dropped into a message is attached too. scan.pdf#page=2 is a page.
Ctrl-C stops an answer. Begin with // to send a line that starts with /."""


def _unescaped(text: str) -> str:
    return text.removeprefix("/") if text.startswith("//") else text


class Chat:
    def __init__(self, pipe: MllamaPipeline, system: str | None, options: Mapping[str, Any]) -> None:
        self._client, self._options = client_of(pipe), options
        self._system = pipe.config.defaults.get("system", "") if system is None else system
        self._messages: list[dict[str, Any]] = []
        self._attached: list[TiledImage] = []  # Not paths, since a file may change or go while its turn is needed.
        self._commands: dict[str, Callable[[str], None]] = {
            "image": self._image,
            "system": self._set_system,
            "reset": self._reset,
            **dict.fromkeys(["help", "?"], lambda _: say(HELP)),
            **dict.fromkeys(["exit", "quit", "bye"], self._exit),
        }
        self._client.prepare("Hi", None, options)  # A bad flag fails here, and not in every turn.

    def run(self) -> None:
        if sys.stdin.isatty():
            self._run_on_a_terminal()
        else:
            self._run_from_a_pipe()

    def _run_from_a_pipe(self) -> None:
        """A line that fails ends it: nobody is there to mend it, and later answers would lack what it gave."""
        try:
            for number, line in enumerate(sys.stdin, start=1):
                try:
                    self._take(line.strip())
                except BrokenPipeError:
                    raise
                except MISTAKES as error:
                    raise ValueError(f"Line {number}: {describe(error)}") from error
        except UnicodeDecodeError as error:
            raise ValueError(f"The input is not {error.encoding} text. Save it as that.") from None
        except EOFError:
            return

    def _run_on_a_terminal(self) -> None:
        _edit_lines()
        say("Type a message, /image PATH_OR_URL to attach an image, or /help.")
        while True:
            try:
                self._take(input(">>> ").strip())
            except EOFError:
                print()
                return
            except KeyboardInterrupt:
                say(f"\nTo leave, type /exit or {_END_OF_INPUT}.")
            except BrokenPipeError:
                raise
            except LimitError as error:
                say(f"error: {error}" + " /reset starts again." * bool(self._messages))
            except MISTAKES as error:
                say(f"error: {describe(error)}")

    def _take(self, line: str) -> None:
        command = re.fullmatch(r"([/\\])(\S+)\s*(.*)", line, re.DOTALL)
        if command and command[2].lower() in self._commands:
            self._commands[command[2].lower()](command[3])
        elif self._client.network.v is not None and (dropped := dropped_images(line))[0]:
            sources, text = dropped
            self._attach_and_ask(sources, _unescaped(text))
        elif command and not line.startswith("//") and (command[1] == "/" or self._resembles_one(command[2])):
            exists = is_there(split_source(line)[0])
            if not exists and (path := leading_path(line)):
                raise ValueError(f"There is no file {path:.200}.")
            advice = "To attach it, type /image first" if exists else "/help lists them"
            raise ValueError(f"There is no command {line.split()[0]:.80}. {advice}.")
        elif _WINDOWS and re.match(r'"?[A-Za-z]:[\\/]', line) and is_there(split_source(line)[0]):
            raise ValueError("That begins with a file's path. To attach it, type /image first.")
        elif line == "\x04":  # Ctrl-D, which Windows' console passes on as text.
            raise EOFError
        elif line:
            self._ask(_unescaped(line))

    def _resembles_one(self, word: str) -> bool:
        """Other words after a backslash are text, as in LaTeX."""
        return bool(difflib.get_close_matches(word, self._commands, cutoff=0.8))

    def attach(self, *sources: str) -> None:
        """All or none."""
        self._attached += list(map(self._client.prompter.tiled, sources))
        for source in sources:
            say(f"Attached {source:.200}.")

    def _attach_and_ask(self, sources: list[str], text: str) -> None:
        self.attach(*sources)
        if text:
            self._ask(text)

    def _image(self, rest: str) -> None:
        if not rest:
            raise ValueError("/image needs a path or a URL.")
        source, text = split_source(rest)
        self._attach_and_ask([source], text)

    def _set_system(self, text: str) -> None:
        if text:
            quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" and text.count(text[0]) == 2
            self._system = text[1:-1] if quoted else text
        say(f"The system message is: {self._system}" if self._system else "There is no system message.")

    def _reset(self, _: str) -> None:
        self._messages, self._attached = [], []
        self._client.engine.reset()
        say("The conversation is cleared.")

    def _exit(self, _: str) -> None:
        raise EOFError

    def _ask(self, text: str) -> None:
        """The turn joins the conversation only if it got some answer. Otherwise its images stay attached."""
        images = [{"type": "image", "image": image} for image in self._attached]
        messages = [*self._messages, {"role": "user", "content": [*images, {"type": "text", "text": text}]}]
        (request,) = self._client.prepare(None, None, {"messages": messages, "system": self._system, **self._options})
        stream, answer = self._client.stream(request), ""
        try:
            with stream, running_the_model():
                for piece in with_progress(stream, request):
                    answer += piece
                    show(piece, end="")
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        finally:
            if answer or stream.result:
                self._messages, self._attached = [*messages, {"role": "assistant", "content": answer}], []
            show()
        if stream.result:
            show_figures(stream.result)
        else:
            say("Stopped.")


def _edit_lines() -> None:
    if sys.platform == "win32":  # Its console edits lines and recalls them.
        return
    try:
        import readline
    except ImportError:
        warn_once("This Python has no readline, so lines have only the terminal's own editing.")
        return

    def complete(line: str, index: int) -> str | None:
        command = re.fullmatch(r"([/\\]image +)(.*)", line)
        paths = _paths_from(command[2]) if command else []
        return command[1] + paths[index] if command and index < len(paths) else None

    readline.set_completer_delims("")
    readline.set_completer(complete)
    if "libedit" in (readline.__doc__ or ""):
        readline.parse_and_bind("bind ^I rl_complete")
    else:
        readline.parse_and_bind("tab: complete")
        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.


def _paths_from(start: str) -> list[str]:
    folder, slash, name = start.rpartition("/")
    with suppress(OSError):
        found = (path for path in typed_path(folder + slash).iterdir() if path.name.startswith(name))
        return sorted(folder + slash + path.name + "/" * path.is_dir() for path in found)
    return []
