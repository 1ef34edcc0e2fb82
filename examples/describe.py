"""Stream a description of a picture: python examples/describe.py [MODEL.gguf PICTURE]"""

import sys
from pathlib import Path

from mllama_gguf import MllamaPipeline

source, picture = sys.argv[1:] or ("demo", Path(__file__).with_name("red-circle.png"))

pipe = MllamaPipeline.from_single_file(source)
for piece in pipe.stream("What is in this image?", image=picture):
    print(piece, end="", flush=True)
print()
