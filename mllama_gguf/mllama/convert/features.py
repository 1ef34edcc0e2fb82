"""Which of the vision tower's inner states a checkpoint was trained on.

Meta's code takes the input of each layer that the configuration lists, and so did transformers up to 4.54. From 4.56 on
it takes the output, which is the next layer's input. A file lists layers by Meta's rule, so raising each index by one
makes every reader compute what the checkpoint did.
"""

import re
from typing import Any, Literal, get_args

from mllama_gguf.errors import warn_of_loss
from mllama_gguf.loaders import Metadata
from mllama_gguf.mllama.layout import TAP_SHIFT

VisionFeatures = Literal["meta", "transformers"]

# In a `config.json` whose indices `load_model` wrote by transformers' rule, so that nothing is left to guess.
FEATURES_KEY = "mllama_gguf_vision_features"
_INDICES = "mllama.vision.intermediate_layers_indices"
_WITH_LAST_OUTPUT, _FIRST_WITH_OUTPUTS = (4, 55), (4, 56)


def check_vision_features(features: object) -> None:
    if features not in (None, *get_args(VisionFeatures)):
        raise ValueError(f"vision_features must be 'meta' or 'transformers', got {features!r}.")


def trained_features(config: Metadata) -> VisionFeatures:
    """By the version of transformers that wrote this `config.json`. One that names none is taken for Meta's."""
    if config.values.get(FEATURES_KEY) == "transformers":
        return "transformers"
    version = config.values.get("transformers_version") or "0.0"
    if not (match := re.match(r"(\d{1,9})\.(\d{1,9})", str(version))):
        raise config.error(f"transformers_version is {version!r:.80}. Give --vision-features meta or transformers")
    if (release := (int(match[1]), int(match[2]))) == _WITH_LAST_OUTPUT:
        warn_of_loss(
            f"{config.path} was saved by transformers 4.55, which by mistake took the last layer's output for all "
            "the vision features. The file will take Meta's. Weights that were trained there may see poorly."
        )
    if release < _FIRST_WITH_OUTPUTS:
        return "meta"
    warn_of_loss(
        f"{config.path} was saved by transformers {match[0]}, which takes other vision features than Meta's code. "
        "The file will take those too. If the weights were only saved there, and not trained, pass "
        "--vision-features meta."
    )
    return "transformers"


def feature_keys(keys: Metadata, features: VisionFeatures) -> dict[str, Any]:
    """What to change among a vision tower's `keys`, for it to give these features."""
    shift = int(features == "transformers")
    change = shift - keys.get(TAP_SHIFT, int, 0)
    return {_INDICES: [index + change for index in keys.get_list(_INDICES, int)], TAP_SHIFT: shift} if change else {}
