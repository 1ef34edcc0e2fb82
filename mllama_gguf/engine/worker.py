"""All that depends on one state of one model: its caches, their scheduler, and the runner."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mllama_gguf.engine.budgets import Budgets
from mllama_gguf.engine.hooks import Hooks
from mllama_gguf.engine.image_cache import CachedImage, ImageCache
from mllama_gguf.engine.kv_cache import KVCache
from mllama_gguf.engine.pool import KVPool
from mllama_gguf.engine.progress import Pace, Progress
from mllama_gguf.engine.request import Call, Draft, Request, TokenEvent
from mllama_gguf.engine.runner import ModelRunner
from mllama_gguf.engine.sampling import Sample, sample
from mllama_gguf.engine.scheduler import Chunk, Scheduler, Step
from mllama_gguf.engine.speculation.lookahead import DraftedRow
from mllama_gguf.engine.speculation.speculator import Speculator
from mllama_gguf.engine.staleness import CHANGED, ModelWatch
from mllama_gguf.errors import is_out_of_memory
from mllama_gguf.internals import forward_hook_tables, network_of

Outcome = tuple[Request, Sample | Tensor | Exception]  # Logits are for a caller that samples.

_INTERRUPTED = "Another call was interrupted while it added a token to this answer, so it cannot go on. Ask again."


class Worker:
    """A step first computes, which changes nothing that lasts, and then commits. So a failure needs no undoing."""

    def __init__(self, model: Any, device: torch.device, max_length: int, draft: Draft) -> None:
        self.watch = ModelWatch(network_of(model), draft)
        self.runner = ModelRunner(model, device)
        network = self.runner.network
        budgets = Budgets.of(network, model.dtype, device, max_length)
        self.kv_cache = KVCache(KVPool(network.text_layout(device), budgets.text))
        self.image_cache = ImageCache(budgets.images)
        self.scheduler = Scheduler(self.kv_cache, self.image_cache, budgets)
        self.speculator = Speculator(draft, max_length, self.runner, self.kv_cache)
        self._has_draft = bool(draft)
        self._hooks, self._pace = Hooks(), Pace()
        self._step_bytes = {
            with_images: sum(weight.nbytes for weight in network.decoding_weights(with_images=with_images))
            for with_images in (False, True)
        }
        self.inconsistent = False  # Whether its records were left half written, as by Ctrl-C.

    def remove_done(self) -> None:
        with self._bookkeeping():
            self.scheduler.remove_done()
            self.speculator.prune(self.scheduler.running)

    def launch_ahead(self, *, with_streams: bool) -> float | None:
        """Replay the CUDA graph of the likely next step, so that the GPU works while the host checks and schedules.

        It writes only to free slots, so a wrong guess needs no undoing. Returns when it began, or None if it made none.
        """
        if not self.runner.is_replaying or self._has_draft or self.inconsistent:
            return None
        start, cache = time.perf_counter(), self.kv_cache
        active = [request for request in self.scheduler.running if not (request.paused or request.done)]
        if not (active and all(request.is_decoding and not request.may_encode for request in active)):
            return None
        if cache.in_use + len(active) > cache.pool.budget.limit or not self.watch.is_decoder_allocated():
            return None
        if with_streams and self.watch.seems_written():  # It waits for the GPU, so it cannot come after.
            return None
        chunks = [Chunk(request, range(len(request.slots), request.length)) for request in active]
        self.runner.launch_ahead(chunks, self._reserve(chunks), cache.pool, self.image_cache.pool)
        return start

    def step(self, requests: list[Request], max_running: int, launched: float | None) -> None:
        """`requests` are all that the engine has, in their order. `launched` is from `launch_ahead`."""
        start = launched or time.perf_counter()
        self._follow_hooks(requests)
        self.runner.plans = None if self._hooks.decoder else self.runner.plans or {}
        with self._bookkeeping():
            step = self.scheduler.schedule(requests, max_running)
        if step is None:
            return
        self._report(step, requests)
        with self._repeatable([chunk.request for chunk in step.chunks]):
            self._run(step, start)
        if any(self._hooks):  # A hook that removes itself is part of the answer, and no change to the model.
            self._hooks = self._find_hooks(requests)

    def _find_hooks(self, requests: list[Request]) -> Hooks:
        hooks = self.watch.hooks(with_images=any(request.may_encode for request in requests))
        if self.runner.model is self.runner.network:
            return hooks
        of_wrapper = itertools.chain.from_iterable(forward_hook_tables([self.runner.model]))
        return hooks._replace(decoder=tuple({*hooks.decoder, *of_wrapper}))

    def _follow_hooks(self, requests: list[Request]) -> None:
        """Whatever a hook may see neither uses the caches nor stays in them, so what they hold is always right."""
        hooks = self._find_hooks(requests)
        in_decoder = hooks.decoder != self._hooks.decoder
        streams = (each for each in requests if each.call.max_unread and each.has_begun and not each.done)
        spoiled = [each for each in streams if (in_decoder and each.is_decoding) or each.recomputes_differently(hooks)]
        if spoiled or hooks != self._hooks:
            for request in spoiled:
                request.fail(RuntimeError(CHANGED))
            with self._bookkeeping():
                self.scheduler.preempt(lambda each: each.may_encode or (in_decoder and not each.is_decoding))
                self.speculator.lookahead.discard(requests)
            self.remove_done()
            self._hooks = hooks
        for request in requests if any(hooks) else ():
            if hooks.decoder or request.may_encode:
                request.run_under(hooks)

    def _run(self, step: Step, start: float) -> None:
        work = self._image_work(step.image)
        with torch.autocast(self.runner.device.type, enabled=False):
            if step.image:
                outcomes = self._encode(step.image, step.chunks)
            else:
                outcomes = self._decode(step.chunks) if step.kind == "decode" else self._forward(step.chunks)
        seconds = time.perf_counter() - start
        self._account(step, seconds)
        if step.kind == "encode":
            self._pace.record("encode", max(work - self._image_work(step.image), 0), seconds)
        elif step.kind == "prefill":
            self._pace.record("prefill", self.runner.network.prefill_work(step.chunks[0].positions), seconds)
        for request, outcome in outcomes:
            length = request.length
            try:
                self._deliver(request, outcome)
            except BaseException as error:  # Its caller might miss a piece, or wait forever for its last.
                if request.length > length or request.logits is not None:
                    request.fail(error if isinstance(error, Exception) else RuntimeError(_INTERRUPTED))
                raise

    def _deliver(self, request: Request, outcome: Sample | Tensor | Exception) -> None:
        if isinstance(outcome, Exception):
            request.fail(outcome)
        elif isinstance(outcome, Tensor):
            request.logits = outcome
            request.call.deliver(TokenEvent(request))
        else:
            text, finish_reason = request.answer.add(outcome.token), request.answer.finish_reason
            request.logprobs += [outcome.logprobs] if outcome.logprobs else []
            if finish_reason and self._changed_during(request.call):
                request.fail(RuntimeError(CHANGED))
            else:
                request.call.deliver(TokenEvent(request, outcome.token, text, outcome.logprobs, finish_reason))

    def _changed_during(self, call: Call) -> bool:
        """An answer's last check. A stream's reader has had its turn between any two steps, so that one is thorough."""
        if call.is_stream:
            return self.watch.changed() or self.watch.was_written(with_images=False)
        return self.watch.seems_written()

    @contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        self.inconsistent = True
        yield
        self.inconsistent = False

    @contextmanager
    def _repeatable(self, requests: list[Request]) -> Iterator[None]:
        """After Ctrl-C in one caller, the requests that got no token draw it again, from the same random numbers."""
        states = [(each, each.length, each.generator.get_state()) for each in requests if each.generator]
        try:
            yield
        except BaseException:
            self.inconsistent |= not all(request.pending for request in requests)
            for request, length, state in states:
                if request.generator and request.length == length:
                    request.generator.set_state(state)
            raise

    def _encode(self, image: CachedImage, waiting: list[Chunk]) -> list[Outcome]:
        self.watch.follow_tower()
        # A GPU runs a layer in less time than the host takes between two steps, so it pauses only for other calls.
        calls = {chunk.request.call for chunk in waiting}
        is_whole = self.runner.on_gpu and all(request.call in calls for request in self.scheduler.running)
        try:
            layers = self.runner.encode(image)
            while is_whole and layers is None and not all(chunk.request.done for chunk in waiting):
                layers = self.runner.encode(image)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return [(chunk.request, error) for chunk in waiting]
        if layers is not None:
            with self._bookkeeping():
                self.image_cache.store(image, layers)
        return []

    def _decode(self, chunks: list[Chunk]) -> list[Outcome]:
        speculator = self.speculator
        if ready := speculator.ready(chunks):
            with self._bookkeeping():
                rows = [speculator.lookahead.accept(chunk.request) for chunk in ready]
            for chunk in ready:
                chunk.request.accepted_tokens += 1
            return self._commit(ready, [[row.slot] for row in rows], [row.logits[None] for row in rows])

        with self._bookkeeping():
            speculator.lookahead.discard(chunk.request for chunk in chunks)
        chunks = speculator.drafted(chunks)
        start = time.perf_counter()
        outcomes = self._forward(chunks)
        speculator.record(chunks, time.perf_counter() - start)
        step_bytes = self._step_bytes[any(chunk.request.images for chunk in chunks)]
        for call in {chunk.request.call for chunk in chunks}:
            call.bytes_read += step_bytes
        return outcomes

    def _reserve(self, chunks: list[Chunk]) -> list[list[int]]:
        counts = [len(chunk.positions) + len(chunk.draft) for chunk in chunks]
        with self._bookkeeping():
            reserved = iter(self.kv_cache.reserve(sum(counts)))
        return [[next(reserved) for _ in range(count)] for count in counts]

    def _forward(self, chunks: list[Chunk]) -> list[Outcome]:
        slots = self._reserve(chunks)
        try:
            logits = self.runner.forward(chunks, slots, self.kv_cache.pool, self.image_cache.pool)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if len(chunks) == 1 and not chunks[0].draft:
                return [(chunks[0].request, error)]
            # To find whose fault it is. It may be only a drafted token's.
            return [outcome for chunk in chunks for outcome in self._forward([chunk._replace(draft=())])]
        return self._commit(chunks, slots, logits)

    def _commit(self, chunks: list[Chunk], slots: list[list[int]], logits: list[Tensor]) -> list[Outcome]:
        """Sample after each chunk, and keep its KV. Its `slots` and `logits` end with those of its draft."""
        sampling = [each.request if each.samples and not each.request.call.caller_samples else None for each in chunks]
        results = sample(torch.cat([each if len(each) == 1 else each[:1] for each in logits]), sampling)
        with self._bookkeeping():
            for (request, positions, draft), own, after, result in zip(chunks, slots, logits, results, strict=True):
                if isinstance(result, Exception):  # One NaN spoils its whole chunk, which others must not find.
                    continue
                own, drafted = own[: len(positions)], own[len(positions) :]
                if request.stays_cached:
                    self.kv_cache.commit(request.slots, map(request.key, positions), own, share=request.reuses_prefix)
                else:
                    self.kv_cache.commit_privately(request.slots, own)
                request.furthest = max(request.furthest, positions.stop)
                if draft:
                    request.drafted_tokens += len(draft)
                    kept = after[1:].clone()  # A CUDA graph's next replay overwrites its output.
                    rows = map(DraftedRow, itertools.count(positions.stop), draft, drafted, kept)
                    self.speculator.lookahead.keep(request, list(rows))
        return [
            (chunk.request, after[0].clone() if result is None else result)
            for chunk, after, result in zip(chunks, logits, results, strict=True)
            if result is not None or chunk.samples
        ]

    def _account(self, step: Step, seconds: float) -> None:
        """A call's clock runs while it is admitted, also during other calls' steps."""
        self.scheduler.charge(step, seconds)
        running = [request for request in self.scheduler.running if not request.paused]
        starting = {request.call for request in running if not request.answer.tokens}
        for call in {request.call for request in running}:
            if call in starting:
                call.first_token_seconds += seconds
            else:
                call.decode_seconds += seconds

    def _image_work(self, image: CachedImage | None) -> float:
        """What is left of its encoding."""
        if image is None or image.pixels is None:
            return 0
        done = image.tiles_done if image.encoding else 0
        return self.runner.network.encoding_work(image.pixels, done)

    def _report(self, step: Step, requests: list[Request]) -> None:
        """Tell the calls that a step serves what it does, and how long it is until all their first tokens."""
        for request in {chunk.request.call: chunk.request for chunk in step.chunks}.values():
            if request.call.on_progress and not request.answer.tokens:
                work = self._work_left(request.call, requests)
                request.call.on_progress(
                    Progress("encoding an image" if step.image else "prefill", self._pace.seconds(work))
                )

    def _work_left(self, call: Call, requests: list[Request]) -> dict[str, float]:
        prefill, images = 0.0, {}
        for request in requests:
            if request.call is call and not request.answer.tokens:
                prefill += self.runner.network.prefill_work(range(len(request.slots), request.length))
                for index in request.images_ahead(len(request.slots)):
                    key = request.image_key(index)
                    images[key] = self.image_cache.find(key) or CachedImage(key, request.prompt.images[index])
        return {"prefill": prefill, "encode": sum(map(self._image_work, images.values()))}
