"""Stream a description of an image: python examples/describe.py [MODEL.gguf IMAGE]"""

import sys
from pathlib import Path

from mllama_gguf import MllamaPipeline

source, image = sys.argv[1:] or ("demo", Path(__file__).with_name("red-circle.png"))

pipe = MllamaPipeline.from_single_file(source)
for piece in pipe.stream("What is in this image?", image=image):
    print(piece, end="", flush=True)
print()
