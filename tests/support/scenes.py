"""Images that the demo model knows."""

import io
import random

from toy import shapes

QUESTION = "What is in this image?"


def scene(name, seed=0):
    """PNG bytes of, for instance, a "red circle"."""
    data = io.BytesIO()
    shapes.draw(random.Random(seed), *name.split(), (56, 56)).save(data, "PNG")
    return data.getvalue()
