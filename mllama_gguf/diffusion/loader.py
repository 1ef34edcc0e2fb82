"""`load_transformer`: every check comes before the weights are read."""

import functools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers import GGUFQuantizationConfig
from torch.overrides import TorchFunctionMode

from mllama_gguf import internals
from mllama_gguf.diffusion.breaks import checked_remover
from mllama_gguf.diffusion.compilable import prepare
from mllama_gguf.diffusion.families import ASK, ZERO_TIMESTEP, recognize, with_markers
from mllama_gguf.diffusion.float16 import guard_float16
from mllama_gguf.diffusion.key_converters import Tensors, namings, tensors_of, unfolded
from mllama_gguf.diffusion.layers import AdoptedLinear, Quantizer, UnalignedLinear
from mllama_gguf.diffusion.projections import without_fused_copies
from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders import HubOptions, Metadata, SourceLike, in_repository, one_snapshot, open_model, single_file
from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.loaders.sources import open_folder
from mllama_gguf.loaders.sources.names import is_saved_file
from mllama_gguf.packing.mapped_files import check_before_forward
from mllama_gguf.packing.options import LoadOptions, refuse_options
from mllama_gguf.packing.pretrained import Pretrained
from mllama_gguf.packing.remote_code import model_texts, write_module
from mllama_gguf.packing.save import Origin
from mllama_gguf.packing.state_dict import fill, key_errors, state_dict
from mllama_gguf.paths import typed_path

CONFIG_KEY = "mllama-gguf.diffusers_config"
SOURCE_KEY = "mllama-gguf.source_name"  # Of the file that it was saved from. See `source_name`.

Config = SourceLike | Mapping[str, Any]

# Models cast a timestep's features to the type of the first two's weights, which for packed ones is uint8.
# Flux's Control LoRAs widen the last, which diffusers cannot do from every type.
_DENSE = re.compile(r"(^|\.)(t_embedder|time_embedder)\.|^x_embedder$")


@one_snapshot()
def load_transformer(
    source: SourceLike,
    *,
    config: Config | None = None,
    subfolder: str | None = None,
    config_revision: str | None = None,
    **options: Any,
) -> Any:
    """A diffusers transformer or UNet from a GGUF file, packed on a map of it, and ready to compile.

    Args:
        source: As for `MllamaPipeline.from_single_file`, or a folder that `save_pretrained` wrote.
        config: The folder or repository of the model or of its pipeline, its config.json, or a dict with its
            `_class_name`. HiDream, Flux, Chroma, Flux 2, SD3, QwenImage, Z-Image and Wan need none.
        subfolder: As in diffusers, that of `config`. Without one, that of a source which is a folder or repository.
        config_revision: That of `config`.
        options: `device` (by default the CPU), `dtype`, `kernels`, `precision`, `disable_mmap` and diffusers'
            standard keywords.

    Raises:
        GGUFError: The file is damaged, is of another model, or does not fit the configuration.
    """
    refuse_options(options, "diffusion transformer")
    chosen = LoadOptions.of_component(**options)
    given = (
        None if config is None else read_config(config, subfolder, replace(chosen.files.hub, revision=config_revision))
    )
    source = in_repository(single_file(source, subfolder if config is None else None), None, None)
    return filled(*checked_model(open_model(source, chosen.files), given), chosen)


def filled(model: Any, tensors: Tensors, chosen: LoadOptions) -> Any:
    remover = checked_remover(model)
    in_float32 = set(internals.float32_modules(model))

    def dtype_of(name: str) -> torch.dtype:
        return chosen.dtype if in_float32.isdisjoint(name.split(".")) else torch.float32

    def is_dense(path: str) -> bool:
        return not in_float32.isdisjoint(path.split(".")) or bool(_DENSE.search(path))

    fill(
        model,
        tensors,
        chosen.kernels,
        dtype_of=dtype_of,
        is_dense=is_dense,
        make_linear=AdoptedLinear,
        make_unaligned=UnalignedLinear,
    )
    if not model.dtype.is_floating_point:  # It has no float tensor, and its pipeline would cast latents to uint8.
        model.register_buffer("dtype_marker", torch.empty(0, dtype=chosen.dtype), persistent=False)
    # Flux's LoRA loader looks for it.
    model.hf_quantizer = Quantizer(GGUFQuantizationConfig(compute_dtype=chosen.dtype))
    prepare(model, remover, chosen.kernels, chosen.precision)
    model.register_forward_pre_hook(check_before_forward)
    return chosen.place(model)


class _EqualToItsBase(type):
    """`from_pipe` drops a model unless `type(model) in expected`, where only diffusers' own class is expected."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[-1]

    __hash__ = type.__hash__


class PackedModel(Pretrained):
    @classmethod
    def from_gguf(cls, source: SourceLike, **options: Any) -> Any:
        if not isinstance(model := load_transformer(source, **options), cls):
            raise GGUFError(f"{source} holds a {type(model).__name__}, and not a {cls.__name__}.")
        return model

    @classmethod
    def from_single_file(cls, source: SourceLike, **options: Any) -> Any:
        return cls.from_gguf(source, **options)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: SourceLike, **options: Any) -> Any:
        """Also of what was saved after `dequantize`."""
        source, own = pretrained_model_name_or_path, {"kernels", "precision", "device"}
        hub = HubOptions(**{each.name: options[each.name] for each in fields(HubOptions) if options.get(each.name)})
        folder = None if options.get("gguf_file") else open_folder(source, options.get("subfolder"), hub)
        if not folder or {".gguf", ".safetensors"} & {Path(name).suffix for name in folder.names} != {".safetensors"}:
            return super().from_pretrained(source, **options)
        dense: Any = cls.__bases__[-1]
        model = dense.from_pretrained(source, **{name: options[name] for name in options.keys() - own})
        guard_float16(model)
        return model.to(options["device"]) if options.get("device") else model

    def save_pretrained(
        self: Any, save_directory: str | os.PathLike[str], *, max_shard_size: int | str | None = None, **options: Any
    ) -> None:
        """Write the weights, still packed, with the present configuration. After `dequantize`, as diffusers does."""
        if max_shard_size is not None:
            options["max_shard_size"] = max_shard_size
        if not hasattr(self, "hf_quantizer"):
            return self._save_dense(typed_path(save_directory), options)
        origin = self.origin.with_keys({CONFIG_KEY: (config := self.to_json_string())})
        with without_fused_copies(self):
            return self.save_gguf(origin, save_directory, options, texts=model_texts(self, json.loads(config)))

    def _save_dense(self, folder: Path, options: dict[str, Any]) -> None:
        if not options.get("is_main_process", True):
            return
        folder.mkdir(parents=True, exist_ok=True)
        write_module(self, folder)  # The index of its pipeline still names our class.
        super(Pretrained, self).save_pretrained(str(folder), **options)  # type: ignore[misc]
        for path in [path for path in folder.iterdir() if is_saved_file(path.name)]:
            path.unlink()  # An earlier save's, which would be loaded in place of this one.

    def check_saved(self, file: GGUFFile) -> None:
        checked_model(file)


@functools.cache
def packed_class(name: str) -> Any:
    """A subclass of the same name, or None if diffusers has no such model. For its module, see `saved_names.py`."""
    if not (isinstance(kind := getattr(diffusers, name, None), type) and issubclass(kind, diffusers.ModelMixin)):
        return None
    return _EqualToItsBase(name, (PackedModel, kind), {"__module__": "mllama_gguf", "__doc__": kind.__doc__})


def source_name(keys: Metadata) -> str:
    """Only this tells some variants apart, so a saved file records it."""
    return keys.get(SOURCE_KEY, str, keys.path.name)


def checked_model(file: GGUFFile, given: Mapping[str, Any] | None = None) -> tuple[Any, Tensors]:
    """An empty model, and the file's tensors under its names."""
    keys, tensors = file.metadata, tensors_of(file)
    config = given or (_saved_config(keys) if CONFIG_KEY in keys.values else recognize(keys, tensors))
    if (config := with_markers(config, tensors)).get("zero_cond_t"):
        tensors.pop(ZERO_TIMESTEP, None)
    model = _empty_model(config, keys, len(tensors))
    model.origin = Origin({"general.architecture": "diffusers", SOURCE_KEY: source_name(keys)})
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
            return kind.from_config(
                {key: config[key] for key in config if key not in ("quantization_config", "auto_map")}
            )
    except (ValueError, TypeError, RuntimeError, LookupError, AssertionError, ArithmeticError, MemoryError) as error:
        raise keys.error(f"its configuration makes no {name}: {error!s:.300}") from error


def _saved_config(keys: Metadata) -> dict[str, Any]:
    try:
        return dict(json.loads(keys.get(CONFIG_KEY, str)))
    except (ValueError, TypeError, RecursionError):
        raise keys.error(f"{CONFIG_KEY} is damaged") from None


def read_config(config: Config, subfolder: str | None, hub: HubOptions) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        if "_class_name" not in config:
            raise ValueError("A config that is a dict needs a _class_name, such as 'FluxTransformer2DModel'.")
        return config
    name = "config.json"
    if os.path.isfile(path := typed_path(config)):  # noqa: PTH113
        config, name = path.parent, path.name
    for inside in [subfolder] if subfolder else [None, "transformer", "unet"]:
        folder = open_folder(config, inside, hub)
        if folder and name in folder.names and "_class_name" in (found := folder.json(name)):
            return found
    raise FileNotFoundError(
        f"{config} is no folder or repository with a diffusers model's {name}, "
        + (f"in {subfolder}/." if subfolder else "in it or in its transformer/ or unet/.")
    )
