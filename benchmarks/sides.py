"""Runs a benchmark's functions in several processes, which may have different versions of the package."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack

import torch


def start(python: str, stack: ExitStack, **environment: str) -> Callable:
    """Start the running script again, with `--work`. The result calls one of its functions there."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([python, sys.argv[0], "--work"], env=os.environ | environment, text=True, **pipes)
    stack.enter_context(process)

    def call(function: Callable, *arguments: object):
        print(json.dumps([function.__name__, *arguments]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return call


@torch.no_grad()
def work() -> None:
    """Calls the script's function that each line of input names."""
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(getattr(sys.modules["__main__"], function)(*arguments)), flush=True)
