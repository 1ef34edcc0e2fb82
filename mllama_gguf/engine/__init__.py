"""From tokenized prompts to their answers: continuous batching over shared KV caches.

An `Engine` takes a model and a tokenizer, and knows no architecture: `model.py` has what it asks of one.
"""
