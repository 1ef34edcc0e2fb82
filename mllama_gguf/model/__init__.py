"""The MLlama network. Pure tensor code, shared by eager, compiled and exported use.

Attributes carry the names of the GGUF tensors. Comments give shapes in these letters:

    B batch           S new tokens        W keys attended to (the window)
    N images          T tiles             P tokens of a tile           M image tokens, over all tiles
    D width           H query heads       K key heads                  E head size
"""

from mllama_gguf.model.batch import ForwardBatch, KeyValues, KVView
from mllama_gguf.model.config import TextConfig, VisionConfig
from mllama_gguf.model.mllama import Mllama

__all__ = ["ForwardBatch", "KVView", "KeyValues", "Mllama", "TextConfig", "VisionConfig"]
