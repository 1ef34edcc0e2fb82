"""The MLlama network. Pure tensor code, shared by eager and compiled use.

Attributes carry the names of the GGUF tensors. Comments give shapes in these letters:

    B batch           S new tokens        W cache slots attended to
    N images          T tiles             P tokens of a tile           M image tokens, over all tiles
    D width           H query heads       K key heads                  E head size
"""

from mllama_gguf.model.cache import Cache, ImageMemory, KeyValues
from mllama_gguf.model.config import TextConfig, VisionConfig
from mllama_gguf.model.mllama import MllamaModel

__all__ = ["Cache", "ImageMemory", "KeyValues", "MllamaModel", "TextConfig", "VisionConfig"]
