"""`load_transformer`: every check comes before the weights are read."""

import functools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers import GGUFQuantizationConfig
from torch.overrides import TorchFunctionMode

from mllama_gguf import internals
from mllama_gguf.diffusion.breaks import checked_remover
from mllama_gguf.diffusion.compilable import prepare
from mllama_gguf.diffusion.families import ASK, ZERO_TIMESTEP, recognize
from mllama_gguf.diffusion.key_converters import Tensors, namings, tensors_of, unfolded
from mllama_gguf.diffusion.layers import AdoptedLinear, Quantizer
from mllama_gguf.loaders import HubOptions, Metadata, SourceLike, in_repository, one_snapshot, open_model
from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.loaders.sources import open_folder
from mllama_gguf.packing.options import LoadOptions, refuse_options
from mllama_gguf.packing.pretrained import Pretrained
from mllama_gguf.packing.save import Origin
from mllama_gguf.packing.state_dict import fill, key_errors, state_dict
from mllama_gguf.paths import typed_path

CONFIG_KEY = "mllama-gguf.diffusers_config"

Config = SourceLike | Mapping[str, Any]

# Models cast a timestep's features to the type of the first two's weights, which for packed ones is uint8.
# Flux's Control LoRAs widen the last, which diffusers cannot do from every type.
_DENSE = re.compile(r"(^|\.)(t_embedder|time_embedder)\.|^x_embedder$")
# The name in the file, and in the model, of tensors that diffusers' converters miss.
_OVERLOOKED = {"img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed"}


@one_snapshot()
def load_transformer(source: SourceLike, *, config: Config | None = None, **options: Any) -> Any:
    """A diffusers transformer or UNet from a GGUF file, packed on a map of it, and ready to compile.

    Args:
        source: As for `MllamaPipeline.from_single_file`, or a folder that `save_pretrained` wrote.
        config: The folder or repository of the model or of its pipeline, its config.json, or a dict with its
            `_class_name`. HiDream, Flux, Chroma, Flux 2, SD3, QwenImage, Z-Image and Wan need none.
        options: `device`, `dtype`, `kernels`, `disable_mmap` and the Hub's keywords, as for `from_single_file`.

    Raises:
        GGUFError: The file is damaged, is of another model, or does not fit the configuration.
    """
    refuse_options(options, "diffusion transformer")
    chosen = LoadOptions.of_component(**options)
    given = None if config is None else _read_config(config, replace(chosen.files.hub, revision=None))
    model, tensors = checked_model(open_model(in_repository(source, None, None), chosen.files), given)

    remover = checked_remover(model)
    in_float32 = set(internals.float32_modules(model))

    def dtype_of(name: str) -> torch.dtype:
        return chosen.dtype if in_float32.isdisjoint(name.split(".")) else torch.float32

    def is_dense(path: str) -> bool:
        return not in_float32.isdisjoint(path.split(".")) or bool(_DENSE.search(path))

    fill(model, tensors, chosen.kernels, dtype_of=dtype_of, is_dense=is_dense, make_linear=AdoptedLinear)
    if not model.dtype.is_floating_point:  # It has no float tensor, and its pipeline would cast latents to uint8.
        model.register_buffer("dtype_marker", torch.empty(0, dtype=chosen.dtype), persistent=False)
    # Flux's LoRA loader looks for it.
    model.hf_quantizer = Quantizer(GGUFQuantizationConfig(compute_dtype=chosen.dtype))
    prepare(model, remover)
    return chosen.place(model)


class PackedModel(Pretrained):
    from_gguf = staticmethod(load_transformer)

    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Write the weights, still packed, with the configuration as it stands."""
        origin = Origin({"general.architecture": "diffusers", CONFIG_KEY: (config := self.to_json_string())})
        self.save_gguf(origin, save_directory, options, texts={"config.json": config})

    def check_saved(self, file: GGUFFile) -> None:
        checked_model(file)


@functools.cache
def packed_class(name: str) -> Any:
    """A subclass of the same name, or None if diffusers has no such model. For its module, see `saved_names.py`."""
    if not (isinstance(kind := getattr(diffusers, name, None), type) and issubclass(kind, diffusers.ModelMixin)):
        return None
    return type(name, (PackedModel, kind), {"__module__": "mllama_gguf", "__doc__": kind.__doc__})


def checked_model(file: GGUFFile, given: Mapping[str, Any] | None = None) -> tuple[Any, Tensors]:
    """An empty model, and the file's tensors under its names."""
    keys, tensors = file.metadata, {_OVERLOOKED.get(name, name): each for name, each in tensors_of(file).items()}
    config = given or (_saved_config(keys) if CONFIG_KEY in keys.values else recognize(keys, tensors))
    tensors.pop(ZERO_TIMESTEP, None)
    model = _empty_model(config, keys, len(tensors))
    ignored = [re.compile(pattern) for pattern in internals.ignored_on_load(model)]
    wanted, readings = state_dict(model), []
    for named in namings(config["_class_name"], tensors, model.config):
        if isinstance(named, Exception):
            # The file's own names would then nearly all be unexpected, and this is the cause.
            cause = f"the tensor {named.args[0]} is missing" if isinstance(named, KeyError) else None
            readings.append((len(wanted) // 2, cause or f"its tensors cannot be converted ({named!s:.200})"))
            continue
        named = {
            name: each for name, each in named.items() if name in wanted or not any(p.search(name) for p in ignored)
        }
        if not (faults := list(key_errors(model, named := unfolded(named, wanted)))):
            return model, named
        more = f", and {len(faults) - 1} more do not fit" * (len(faults) > 1)
        readings.append((len(faults), "the tensor {} {}".format(*faults[0]) + more))
    architecture = f"with the architecture {keys.values.get('general.architecture')!r:.80}"
    advice = "" if given else f". If it is a variant: {ASK}"
    raise keys.error(f"this file, {architecture}, does not fit the {config['_class_name']}: {min(readings)[1]}{advice}")


class _WeightLimit(TorchFunctionMode):
    """Stops this thread from building a model that is far too deep for its file, whichever setting makes it so."""

    def __init__(self, stored: int) -> None:
        super().__init__()
        # A converter splits a fused tensor in up to four. A near miss is built, for an error that names its tensors.
        self.stored, self.left = stored, 4 * stored + 2048

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.left -= func is torch.empty  # By which torch's layers make each weight.
        if self.left < 0:
            raise ValueError(f"it has far more layers than the file's {self.stored} tensors could fill")
        return func(*args, **kwargs or {})


def _empty_model(config: Mapping[str, Any], keys: Metadata, stored: int) -> Any:
    if not isinstance(name := config.get("_class_name"), str) or (kind := packed_class(name)) is None:
        raise keys.error(f"its configuration's _class_name is {name!r:.80}, and no model of diffusers has that name")
    try:
        with (
            init_empty_weights(include_buffers=False),
            _WeightLimit(stored),
        ):  # Buffers that no file holds are computed.
            return kind.from_config({key: config[key] for key in config if key != "quantization_config"})
    except (ValueError, TypeError, RuntimeError, LookupError, AssertionError, ArithmeticError, MemoryError) as error:
        raise keys.error(f"its configuration makes no {name}: {error!s:.300}") from error


def _saved_config(keys: Metadata) -> dict[str, Any]:
    try:
        return dict(json.loads(keys.get(CONFIG_KEY, str)))
    except (ValueError, TypeError, RecursionError):
        raise keys.error(f"{CONFIG_KEY} is damaged") from None


def _read_config(config: Config, hub: HubOptions) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        if "_class_name" not in config:
            raise ValueError("A config that is a dict needs a _class_name, such as 'FluxTransformer2DModel'.")
        return config
    name = "config.json"
    if os.path.isfile(path := typed_path(config)):  # noqa: PTH113
        config, name = path.parent, path.name
    for subfolder in None, "transformer", "unet":
        folder = open_folder(config, subfolder, hub)
        if folder and name in folder.names and "_class_name" in (found := folder.json(name)):
            return found
    raise FileNotFoundError(
        f"{config} is no folder or repository with a diffusers model's {name}, in it or in its transformer/ or unet/."
    )
