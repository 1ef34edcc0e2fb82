"""Reads a PEFT LoRA adapter, under GGUF's names."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor

from mllama_gguf.loaders.safetensors import PICKLED, open_tensors, shard_names
from mllama_gguf.loaders.sources import HubOptions, SourceLike, one_snapshot, open_folder
from mllama_gguf.loaders.sources.folder import Folder
from mllama_gguf.loaders.tensors import StoredTensor
from mllama_gguf.paths import typed_path

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# An empty tensor, whose name gives an order of rows.
ROW_RECORD = re.compile(r"\.lora_B\.(?:[^.]+\.)?(rows_v\d+_\w+)$")
# What a state dict keeps of the run that made it: wrappers for compiling and sharding, and the adapter's name.
_WRAPPER = re.compile(r"^module\.|(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_ADAPTER_NAME = re.compile(r"(\.lora_(?:embedding_)?[AB]|\.modules_to_save)\.(?!weight$|bias$)[^.]+")
_TRAINERS_OWN = re.compile(r"adapter_model\b|training_args|optimizer|scheduler|scaler|rng_state|random_states")
_EMPTY_PICKLE = 4096  # Bytes. Some trainers write `non_lora_*` even when it holds no tensor.
# Settings under which an adapter is more than a product added to each matrix.
_VARIANTS = "use_dora", "use_qalora", "lora_bias", "alora_invocation_tokens", "layer_replication", "fan_in_fan_out"
# The others, such as PiSSA, alter the base.
PLAIN_STARTS = "True", "False", "gaussian", "eva", "orthogonal", "mica", "nora"
_EMBEDDINGS = {"token_embd.weight": "embed_tokens|token_embd", "output.weight": r"lm_head|\boutput\b"}
# peft saves these beside an adapter on either. From a packed model they are frozen bytes.
_PACKED_COPIES = tuple(f"{name}{inner}.weight" for name in ("embed_tokens", "lm_head") for inner in ("", ".base_layer"))


class TensorName(NamedTuple):
    name: str  # In a GGUF file.
    in_file_order: bool  # Whether the adapter was trained over such a file, and so has its order of rows.


Rename = Callable[[str], TensorName | None]  # From an adapter's name for a tensor. None if no model has it.


class Update(NamedTuple):
    """A matrix gains `scaling * up @ down`."""

    up: Tensor  # float32 [rows, rank]
    down: Tensor  # float32 [rank, row length]
    scaling: float


@dataclass(frozen=True)
class Adapter:
    label: str
    base: str  # The name of the model that it was trained on.
    folder: Folder | None = None
    architecture: str | None = None  # Of the base, if it is recorded.
    updates: dict[str, Update] = field(default_factory=dict)
    whole: dict[str, StoredTensor] = field(default_factory=dict)  # Trained outright, as by `modules_to_save`.
    # Of the embeddings that it was trained over, which may not be the base's.
    copies: dict[str, StoredTensor] = field(default_factory=dict)
    in_file_order: set[str] = field(default_factory=set)  # Those whose rows are as in a GGUF file, not transformers.
    row_records: set[str] = field(default_factory=set)  # What it says of that file's order. See `ROW_RECORD`.
    is_recent: bool = False  # Whether a peft that records its version trained it over a named model.
    left_out: list[str] = field(default_factory=list)  # Warnings for whoever applies it.

    def mismatch(self, cause: str) -> ValueError:
        trained = f" It was trained on {self.base:.200}." if self.base else ""
        return ValueError(f"{self.label} is an adapter for another model: {cause}.{trained}")

    @classmethod
    @one_snapshot()
    def read(
        cls, source: SourceLike, rename: Rename, hub: HubOptions, subfolder: str | None = None, name: str | None = None
    ) -> Self:
        """`source` is a folder or a repository, or the weights' file beside their configuration."""
        path = typed_path(source)
        if os.path.isfile(path):  # noqa: PTH113
            if path.suffix != ".safetensors" and path.name != CONFIG:
                raise ValueError(f"{source} is not a PEFT adapter's folder, or a safetensors or .gguf file.")
            source, name = path.parent, name if path.name == CONFIG else path.name
        folder = open_folder(source, subfolder, hub)
        if folder is None:
            raise FileNotFoundError(f"{source} is neither a folder nor a repository, as an adapter would be.")
        if CONFIG not in folder.names:
            raise FileNotFoundError(f"{folder.label} has no {CONFIG}, so it is not a PEFT adapter.")
        config = _checked_config(folder)
        base = str(config.get("base_model_name_or_path") or "")
        adapter = cls(folder.label, base, folder, is_recent=bool(base and config.get("peft_version")))
        shards = shard_names(folder, (name or WEIGHTS).removesuffix(".safetensors"))
        adapter.left_out.extend(_other_weights(folder, shards, is_named=bool(name)))
        factors: dict[str, dict[str, Tensor]] = {}
        for name, tensor in adapter._tensors(open_tensors(folder, shards, mapped=False, unused=_PACKED_COPIES)).items():
            if match := _FACTOR.fullmatch(name):
                if not (values := tensor.floats()).isfinite().all():
                    raise ValueError(f"{folder.label}: the tensor {name:.200} holds a NaN or an infinity.")
                # An embedding's table is the transpose of a linear layer's matrix.
                side = {"A": "down", "B": "up"}[match[2]] if match[2] else {"A": "up", "B": "down"}[match[3]]
                factors.setdefault(match[1], {})[side] = values.flatten(1) if match[2] else values.T
            elif ".lora_" in name:
                raise ValueError(f"{folder.label} holds {name:.200}, and only plain LoRA is supported.")
            elif ".original_module." not in name:
                ours = adapter._name(re.sub(r"\.(base_layer|modules_to_save)\.", ".", name), rename)
                frozen = ours in _EMBEDDINGS and not re.search(_EMBEDDINGS[ours], str(config.get("modules_to_save")))
                (adapter.copies if frozen else adapter.whole)[ours] = tensor
        names = {module: adapter._name(f"{module}.weight", rename) for module in factors}
        if idle := [module for module in factors if not _is_target(folder, config, module)]:
            adapter.left_out.append(
                f"{folder.label}: as in peft, {len(idle)} layers that {CONFIG} does not target are left out, "
                f"such as {idle[0].removeprefix('base_model.model.'):.200}."
            )
        for module in idle:
            del factors[module]
        for module, pair in factors.items():
            if len(pair) < 2 or not 0 < pair["up"].shape[1] == len(pair["down"]):
                raise ValueError(f"{folder.label}: the two matrices of {module:.200} are not a pair.")
            scaling = _scaling(folder, config, module.removeprefix("base_model.model."), len(pair["down"]))
            adapter.updates[names[module]] = Update(pair["up"], pair["down"], scaling)
        if not adapter.updates:
            raise ValueError(f"{folder.label} holds no LoRA matrices.")
        return adapter

    def _name(self, name: str, rename: Rename) -> str:
        if (found := rename(name := name.removeprefix("base_model.model."))) is None:
            raise self.mismatch(f"this one has no {name:.200}")
        if found.in_file_order:
            self.in_file_order.add(found.name)
        return found.name

    def _tensors(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Under the names that peft's own saving gives them."""
        self.row_records.update(match[1] for match in map(ROW_RECORD.search, stored) if match)
        weights = {name: tensor for name, tensor in stored.items() if not ROW_RECORD.search(name)}
        tensors = {_ADAPTER_NAME.sub(r"\1", _WRAPPER.sub("", name)): tensor for name, tensor in weights.items()}
        if len(tensors) < len(weights):
            raise ValueError(f"{self.label} holds several adapters in one file. Save the one that you want with peft.")
        return tensors


def _other_weights(folder: Folder, shards: list[str], *, is_named: bool) -> list[str]:
    """Warnings of them. Those that were surely trained with the adapter are an error, unless its file `is_named`."""
    weights = (name for name in folder.names if name.endswith((".safetensors", *PICKLED)) and name not in shards)
    others = [name for name in weights if not (name.startswith(".") or _TRAINERS_OWN.match(name))]
    remedy = "merge both into the model with the trainer's own script, and convert that."
    for name in others:
        if not is_named and name.startswith("non_lora_") and folder.fetch(name).stat().st_size > _EMPTY_PICKLE:
            raise ValueError(
                f"{folder.label} also holds {name:.200}, weights that were trained with the adapter and cannot be "
                f"loaded. Name {WEIGHTS} itself to do without them, or {remedy}"
            )
    if not others:
        return []
    return [
        f"{folder.label} also holds {', '.join(others):.300}, which is not loaded. If those weights were trained with "
        f"the adapter, {remedy}"
    ]


def _is_target(folder: Folder, config: dict[str, Any], module: str) -> bool:
    """By peft's rules, which `convert` follows without having peft."""
    module = module.removeprefix("base_model.model.")

    def matches(wanted: Any) -> bool:
        if isinstance(wanted, str):
            return bool(re.fullmatch(wanted, module))
        return any(f".{module}".endswith(f".{each}") for each in wanted)

    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    try:
        if matches(config.get("exclude_modules") or []):
            return False
        if not targets or targets == "all-linear":
            return True
        if isinstance(targets, str) or module in targets or layers in (None, []):
            return matches(targets)
        stacks = config.get("layers_pattern") or ["[^.]*"]
        stack = stacks if isinstance(stacks, str) else "|".join(stacks)
        place = re.match(rf".*\.(?:{stack})\.(?P<layer>\d+)\.", module)
        chosen = [layers] if isinstance(layers, int) else layers
        return matches(targets) and place is not None and int(place["layer"]) in chosen
    except (TypeError, re.error):
        raise ValueError(f"{folder.label}: the settings in {CONFIG} that choose the layers are damaged.") from None


def _checked_config(folder: Folder) -> dict[str, Any]:
    config = folder.json(CONFIG)
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"{folder.label} is an adapter of the kind {kind!s:.40}, and only LoRA is supported.")
    unsupported = [name for name in (*_VARIANTS, "trainable_token_indices") if config.get(name)]
    if str(start := config.get("init_lora_weights", True)) not in PLAIN_STARTS:
        unsupported.append(f"init_lora_weights={start!s:.40}")
    if unsupported:
        raise ValueError(
            f"{folder.label} uses {unsupported[0]}, and only plain LoRA is supported. Merge it into its model with "
            "peft, and convert that."
        )
    return config


def _scaling(folder: Folder, config: dict[str, Any], module: str, rank: int) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        scaling = float(next(own, config.get("lora_alpha", 8))) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
    except (AttributeError, TypeError, ValueError, re.error):
        scaling = math.nan
    if not math.isfinite(scaling):
        raise ValueError(f"{folder.label}: lora_alpha or alpha_pattern in {CONFIG} is damaged.")
    return scaling
