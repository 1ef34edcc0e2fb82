"""A Ray cluster of one machine that stays on the loopback interface, with no dashboard and no usage statistics."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from harness import kill

# A driver needs these too.
SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray swaps 127.0.0.1 for the machine's own address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # At the default of 15, workers starve on a machine that has other work.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}


@contextlib.contextmanager
def local_ray(cores: int) -> Iterator[tuple[str, psutil.Process]]:
    """Its address, and the process that all of it descends from."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Without this file Ray asks the clouds' metadata addresses where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", f"--port={port}"]
        command += "--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"
        command += f"--num-cpus={cores}", "--num-gpus=0", "--object-store-memory=200000000", f"--temp-dir={home}"
        env = os.environ | SETTINGS | {"HOME": home, "PYTHONUNBUFFERED": "1"}
        with psutil.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as head:
            try:
                said = []
                while not said or "Ray runtime started" not in said[-1]:
                    said.append(head.stdout.readline())
                    if not said[-1]:
                        raise OSError(f"Ray did not start: {''.join(said)}")
                yield f"127.0.0.1:{port}", head
            finally:
                kill(head)
