"""Log probabilities, in the shape that OpenAI's and Ollama's protocols share."""

from typing import Any

from mllama_gguf.engine.request import TokenEvent

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


def logprob_entries(event: TokenEvent) -> list[dict[str, Any]]:
    """One, or none if they were not asked for or the token only ends the answer."""
    answer = event.request.answer
    if event.logprobs is None or event.token in answer.stop_ids:
        return []

    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = answer.tokenizer.spelling(token)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}

    top = [entry(*each) for each in event.logprobs.top]
    return [entry(event.logprobs.id, event.logprobs.logprob) | {"top_logprobs": top}]
