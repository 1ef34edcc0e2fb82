"""Captions on Ray Data, with one model in each worker. Only the driver writes, so a retry cannot write twice."""

import importlib.util
import itertools
import json
import logging
import os
import signal
import socket
import warnings
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from mllama_gguf.apps.captioning.captioner import Captioner, Task
from mllama_gguf.apps.captioning.outcome import Outcome
from mllama_gguf.errors import warn_of_loss

MAX_ATTEMPTS = 4  # For a batch whose workers die. Ray itself would try for ever.

_BATCHES_PER_DATASET = 256  # For each worker. Ray keeps a record of every block until its dataset ends.


def check_address(address: str) -> None:
    """Ray itself keeps trying a wrong address for minutes."""
    if importlib.util.find_spec("ray") is None:
        raise ImportError("--ray needs Ray Data: install mllama-gguf with its `ray` extra.")
    if address == "auto":
        return
    place = urlsplit(f"//{address}")
    if place.path or not address.rpartition(":")[2].isdigit():
        raise ValueError(f"--ray takes auto or the HOST:PORT that `ray start --head` prints, got {address!r}.")
    try:
        socket.create_connection((place.hostname, place.port or 0), timeout=10).close()
    except OSError as error:
        raise OSError(f"No Ray cluster answers at {address}: {error.strerror or error}.") from None


class _AttemptCounter:
    """An actor that counts how often each unfinished batch was begun."""

    def __init__(self) -> None:
        self._begun = Counter[str]()

    def begin(self, row: str) -> int:
        self._begun[row] += 1
        return self._begun[row]

    def end(self, row: str) -> None:
        del self._begun[row]


class _Worker:
    def __init__(self, task: Task, attempts: Any) -> None:
        self._task, self._attempts = task, attempts
        self._captioner: Captioner | None = None

    def __call__(self, block: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """A row is one batch. Rows hold JSON, which carries even a name that is not Unicode."""
        outcomes, fatal = [], None
        with warnings.catch_warnings(record=True) as caught:
            try:
                outcomes = [each for row in block["item"] for each in self._caption(str(row))]
            except Exception as error:  # Ray would bury the message in tracebacks.
                fatal = f"The worker on {socket.gethostname()} failed: {error}"
        return {"reply": [json.dumps([outcomes, [str(each.message) for each in caught], fatal])]}

    def _caption(self, row: str) -> list[Outcome]:
        import ray

        if not self._task.folder.is_dir():
            raise FileNotFoundError(f"it has no folder {self._task.folder}. Every machine needs that path.")
        if ray.get(self._attempts.begin.remote(row)) > MAX_ATTEMPTS:
            error = f"{MAX_ATTEMPTS} workers died on its batch. If they lack memory, lower --batch-size or --workers."
            return [Outcome(name, error=error) for name in json.loads(row)]
        self._captioner = self._captioner or Captioner(self._task)
        (outcomes,) = self._captioner.caption([json.loads(row)])
        self._attempts.end.remote(row)
        return outcomes


def caption_on_cluster(
    task: Task, address: str, workers: int | None, batches: Iterator[Sequence[str]]
) -> Generator[list[Outcome], None, None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError) as error:
        raise OSError(f"Cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}") from None
    signal.signal(signal.SIGTERM, on_term)  # Ray's own dumps a stack.
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        count, share = plan([node["Resources"] for node in ray.nodes() if node["Alive"]], workers)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # It must outlive any worker's machine.
        attempts = ray.remote(num_cpus=0, label_selector=here)(_AttemptCounter).remote()
        while rows := list(map(json.dumps, itertools.islice(batches, _BATCHES_PER_DATASET * count))):
            dataset = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
                _Worker,
                batch_size=None,
                fn_constructor_args=[task, attempts],
                compute=ray.data.ActorPoolStrategy(size=min(count, len(rows)), max_tasks_in_flight_per_actor=1),
                **share,
            )
            for block in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                yield from map(_received, block["reply"])
    except ray.exceptions.RayError as error:
        raise OSError(f"The cluster failed, and running again resumes. {str(error).splitlines()[0]}") from None
    finally:
        ray.shutdown()


def _received(reply: str) -> list[Outcome]:
    outcomes, messages, fatal = json.loads(reply)
    for message in messages:
        warn_of_loss(message)
    if fatal:
        raise OSError(fatal)
    return [Outcome(*each) for each in outcomes]


def plan(nodes: Sequence[Mapping[str, float]], wanted: int | None) -> tuple[int, dict[str, Any]]:
    """The number of workers, and what each takes. By default a GPU each, or without any, a machine's cores."""
    if gpus := sum(int(node.get("GPU", 0)) for node in nodes):
        if wanted and wanted > gpus:
            raise ValueError(f"--workers is {wanted}, but the cluster has {gpus} GPUs.")
        return wanted or gpus, {"num_gpus": 1}
    cores = [count for node in nodes if (count := int(node.get("CPU", 0)))]
    if (wanted := wanted or max(len(cores), 1)) > sum(cores):
        raise ValueError(f"{wanted} workers need as many cores, and the cluster has {sum(cores)}.")
    each = max(share for share in range(1, max(cores) + 1) if sum(count // share for count in cores) >= wanted)
    return wanted, {"num_cpus": each}
