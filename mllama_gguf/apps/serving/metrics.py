"""Prometheus' metrics, under vLLM's names, so that its dashboards work.

Every client with the key can read them. So they are totals over all clients, no label's value comes from a request, and
a request counts only once it has ended, so that nobody can follow its tokens.
"""

from typing import Any

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.responses import Response

from mllama_gguf.apps.serving.dispatch import Dispatcher
from mllama_gguf.apps.serving.exchange import Exchange
from mllama_gguf.apps.serving.gate import QUEUED_PATHS

# Seconds, from a GPU's token to a CPU's page.
_BUCKETS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280


class Metrics:
    def __init__(self, dispatcher: Dispatcher, model_name: str) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def metric(kind: Any, name: str, description: str, **options: Any) -> Any:
            return kind(f"vllm:{name}", description, ["model_name"], registry=registry, **options).labels(model_name)

        def seconds(name: str, description: str) -> Histogram:
            return metric(Histogram, f"{name}_seconds", description, buckets=_BUCKETS)

        running = metric(Gauge, "num_requests_running", "Answers that the model is working on.")
        running.set_function(lambda: dispatcher.running)
        waiting = metric(Gauge, "num_requests_waiting", "Answers that wait for a place in the batch.")
        waiting.set_function(lambda: dispatcher.waiting)
        self._prompt_tokens = metric(Counter, "prompt_tokens", "Tokens of the prompts that were read.")
        self._generation_tokens = metric(Counter, "generation_tokens", "Tokens of the answers.")
        self._queries = metric(Counter, "prefix_cache_queries", "Tokens that were looked up in the prefix cache.")
        self._hits = metric(Counter, "prefix_cache_hits", "Tokens that the prefix cache had.")
        self._first_token = seconds("time_to_first_token", "From a request's headers to its first token.")
        self._per_token = seconds("request_time_per_output_token", "A request's mean time for each later token.")
        self._latency = seconds("e2e_request_latency", "From a request's headers to its last token.")
        labels = "model_name", "finished_reason"
        ended = Counter("vllm:request_success", "Answers, by how they ended.", labels, registry=registry)
        self._ended = {reason: ended.labels(model_name, reason) for reason in ("stop", "length", "abort", "error")}
        self._replies = Counter("http_requests", "Replies of every kind.", ["handler", "status"], registry=registry)

    def observe(self, exchange: Exchange, path: str) -> None:
        self._replies.labels(path if path in QUEUED_PATHS else "other", f"{exchange.status // 100}xx").inc()
        for reason in exchange.finish_reasons:
            self._ended[reason].inc()
        if exchange.first_token_seconds is None:
            return
        usage = exchange.usage
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._generation_tokens.inc(usage.completion_tokens)
        self._queries.inc(usage.prompt_tokens)
        self._hits.inc(usage.cached_tokens)
        self._first_token.observe(exchange.first_token_seconds)
        self._latency.observe(exchange.last_token_seconds)
        if (seconds := exchange.seconds_per_token) is not None:
            self._per_token.observe(seconds)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
