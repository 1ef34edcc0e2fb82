"""From tokenized prompts to their answers: continuous batching over shared KV caches.

The pipeline, the server, the captioner and the benchmark each hold a `Client` of one `Engine`.
"""
