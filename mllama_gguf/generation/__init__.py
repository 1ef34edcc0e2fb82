"""The steps between a tokenized prompt and its answer."""
