"""`--ray`, on a real cluster."""

import contextlib
import os
import subprocess
import sys
import time

import psutil
import pytest

from local_ray import SETTINGS, local_ray
from mllama_gguf.apps.captioning.cluster import plan
from support import noise, tiny


@pytest.mark.slow
def test_a_cluster_gives_the_local_captions_though_a_worker_dies(folder, caption, tmp_path):
    for index in range(45):
        noise((50, 50), index).save(folder / f"{index}.png")
    (folder / "bad.png").write_text("junk")
    here, there = tmp_path / "here.jsonl", tmp_path / "there.jsonl"
    flags = "--prompt", "{name}", "--max-new-tokens", "24", "--temperature", "1", "--seed", "3", "--batch-size", "2"
    caption(*flags, "--jsonl", here, source=tiny.F16, prompt=None, status=1)

    with local_ray(cores=2) as (address, head):
        command = [sys.executable, "-m", "mllama_gguf", "caption", tiny.F16.name, folder, *flags, "--jsonl", there]
        command += "--ray", address, "--workers", "2"
        with subprocess.Popen(
            command, env=os.environ | SETTINGS, cwd=tiny.DATA, stderr=subprocess.PIPE, text=True
        ) as run:
            deadline = time.monotonic() + 300
            try:
                while not (there.exists() and there.stat().st_size) and run.poll() is None:
                    assert time.monotonic() < deadline
                    time.sleep(0.01)
                workers, listening = [], []
                for each in head.children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends idle processes at any time.
                        listening += [c for c in each.net_connections() if c.status == "LISTEN"]
                        if "_Worker" in " ".join(each.cmdline()):
                            workers.append(each)
                next(each for each in workers if any(tiny.F16.name in m.path for m in each.memory_maps())).kill()
                assert len(there.read_bytes().splitlines()) < 40
                assert len(workers) == 2
                assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}
                said = run.communicate(timeout=300)[1]
            finally:
                run.kill()
    assert run.returncode == 1
    assert "Skipped bad.png" in said
    assert sorted(there.read_bytes().splitlines()) == sorted(here.read_bytes().splitlines()), said


@pytest.mark.parametrize(
    ("nodes", "wanted", "planned"),
    [
        ([{}, {"CPU": 16}, {"CPU": 16}], None, (2, {"num_cpus": 16})),
        ([{"CPU": 16}, {"CPU": 8}], 3, (3, {"num_cpus": 8})),
        ([{"CPU": 4}, {"CPU": 8, "GPU": 2}, {"CPU": 8, "GPU": 1}], None, (3, {"num_gpus": 1})),
    ],
)
def test_plans(nodes, wanted, planned):
    assert plan(nodes, wanted) == planned
    with pytest.raises(ValueError, match="the cluster has"):
        plan(nodes, 99)
