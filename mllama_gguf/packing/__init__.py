"""Fills, checks, places, adapts and saves any `nn.Module`. It knows no architecture."""
