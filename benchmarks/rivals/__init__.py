"""Drives the programs that `peers.py` compares with."""
