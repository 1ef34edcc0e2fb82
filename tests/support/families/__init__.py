"""A very small model of each family that diffusers loads from a single file, and the published sizes of some."""

import diffusers

from support.families import flux, images, unet, videos, wan
from support.families.family import Family
from support.families.published import PUBLISHED

__all__ = ["FAMILIES", "PUBLISHED", "Family"]

FAMILIES = flux.FAMILIES | images.FAMILIES | wan.FAMILIES | videos.FAMILIES | unet.FAMILIES
FAMILIES = {name: family for name, family in FAMILIES.items() if hasattr(diffusers, name)}  # Older ones lack some.
