"""Triton reads this setting when it is imported, so it comes before everything under tests/."""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
