"""Lets peft take transformers' layer names for our model, in a `LoraConfig` and in an adapter's weights.

peft matches a configuration against the modules' paths, and asks the model nothing. But its tuner first takes the model
as a child, which torch announces to a hook. That hook comes with the first of our models, and changes only such a
model's tuners, and none of peft's classes.
"""

import copy
import re
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from mllama_gguf.internals import network_of
from mllama_gguf.loaders import StoredTensor
from mllama_gguf.loaders.adapter import PLAIN_STARTS
from mllama_gguf.loaders.decoder import interleaved
from mllama_gguf.mllama.adapter_rows import fit_rows, record_rows
from mllama_gguf.mllama.hf_layers import hf_paths, interleaved_head
from mllama_gguf.mllama.names import file_name, gguf_name, hf_name
from mllama_gguf.mllama.network import Mllama
from mllama_gguf.packing.lora import differs, is_packed, loaded_scales
from mllama_gguf.packing.save import file_keys

_NOT_ALL_LINEAR = "output", "v.patch_embd"  # peft leaves out the head, and transformers' patch embedding is a Conv2d.


@cache
def install_hook() -> None:
    """It stays. A finalizer could remove it while torch runs its hooks, or while dynamo builds a guard on them."""
    nn.modules.module.register_module_module_registration_hook(_on_child_module)


def _on_child_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "model" and hasattr(type(parent), "inject_adapter") and isinstance(network_of(child), Mllama):
        vars(parent)["inject_adapter"] = partial(_inject_adapter, parent)
        vars(parent).update(
            {method: partial(_merge, parent, method) for method in ("merge_and_unload", "merge_adapter")}
        )
        if not vars(model := network_of(child)).get("_takes_hf_names"):
            vars(model)["_takes_hf_names"] = True
            model.register_load_state_dict_pre_hook(fit_rows)
            model.register_load_state_dict_pre_hook(_take_hf_names)


def _inject_adapter(tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    network = network_of(model)
    if (config := tuner.peft_config[adapter_name]).peft_type == "LORA" and config.target_modules:
        tuner.peft_config[adapter_name] = config = _under_our_names(config, network)
        _check_trainable(config, network)
    # `lora.add` hides the other adapters' configurations from peft, and turns them on again itself.
    loaded = [name for name in loaded_scales(network) if name in tuner.peft_config and name != adapter_name]
    if loaded and adapter_name in tuner.active_adapters:
        del tuner.peft_config[adapter_name]
        raise ValueError(
            f"peft turns off the adapters that were loaded ({', '.join(loaded)}). To build on them, merge them first "
            "with `mllama-gguf convert`. To start from the bare model, call pipe.set_adapters([])."
        )
    type(tuner).inject_adapter(tuner, model, adapter_name, *args, **kwargs)
    if config.peft_type == "LORA":
        record_rows(network, adapter_name)


def _check_trainable(config: Any, model: Mllama) -> None:
    """peft would fail on the packed bytes, or for a name that it does not find, train nothing."""
    from peft.tuners.tuners_utils import check_target_module_exists

    packed = [path.removesuffix(".base_layer") for path, each in model.named_modules() if is_packed(each)]
    for name in config.modules_to_save or ():
        found = [path for path, _ in model.named_modules() if f".{path}".endswith(f".{name}")]
        if not found or set(found) & set(packed):
            raise ValueError(
                f"modules_to_save has {name!r}. It takes only norms, by our names, such as 'output_norm': packed "
                "weights cannot be trained outright. Put a matrix in target_modules."
            )
    starts_from_weights = str(config.init_lora_weights) not in PLAIN_STARTS
    reading = {"use_dora": config.use_dora, "init_lora_weights": starts_from_weights}
    reading = reading if any(check_target_module_exists(config, path) for path in packed) else {}
    for name, is_used in (reading | {"trainable_token_indices": config.trainable_token_indices}).items():
        if is_used:
            raise ValueError(f"{name}={getattr(config, name)!r:.40} needs dense weights, and these are packed.")


def _merge(tuner: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    if any(is_packed(getattr(layer, "base_layer", None)) for layer in tuner.modules()):
        raise ValueError(
            f"{method}() cannot add an adapter to packed weights. Save it with pipe.save_lora_weights(FOLDER), and "
            "merge it with `mllama-gguf convert MODEL.gguf OUT.gguf --lora FOLDER`."
        )
    return getattr(type(tuner), method)(tuner, *args, **kwargs)


def _under_our_names(config: Any, model: Mllama) -> Any:
    """A copy that chooses the same layers by our names alone, or `config` if it does so already."""
    from peft.tuners.tuners_utils import check_target_module_exists

    def changed(**settings: Any) -> Any:
        vars(other := copy.copy(config)).update(settings)
        return other

    layers = {path: [path, *theirs] for path, _ in model.named_modules() if (theirs := hf_paths(model, path))}

    def matching(**settings: Any) -> set[str]:
        rule = changed(**settings | {"exclude_modules": None})
        return {path for path, names in layers.items() if any(check_target_module_exists(rule, each) for each in names)}

    if str(config.target_modules).lower() == "all-linear":
        bases = {path: getattr(layer := model.get_submodule(path), "base_layer", layer) for path in layers}
        targets = {path for path, base in bases.items() if isinstance(base, nn.Linear) and path not in _NOT_ALL_LINEAR}
    else:
        targets = matching()
    if config.exclude_modules:
        targets -= matching(target_modules=config.exclude_modules, layers_to_transform=None)

    def by_layer(patterns: dict[str, Any]) -> dict[str, Any]:
        """As in peft, the first pattern that ends a layer's path counts."""
        return {
            _anchored([path]): value
            for pattern, value in reversed(patterns.items())
            for path in targets
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in layers[path])
        }

    as_written = {path for path in layers if check_target_module_exists(config, path)}
    if not targets or (targets == as_written and not (config.rank_pattern or config.alpha_pattern)):
        return config
    return changed(
        target_modules=_anchored([path for path in layers if path in targets]),
        rank_pattern=by_layer(config.rank_pattern or {}),
        alpha_pattern=by_layer(config.alpha_pattern or {}),
        **dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern"]),
    )


def _anchored(paths: list[str]) -> str:
    """Or else peft would take `v.blk.0.attn_q` for `blk.0.attn_q`."""
    return rf"^(?:_orig_mod\.)?(?:{'|'.join(map(re.escape, paths))})"


def _take_hf_names(model: Mllama, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Before `load_state_dict`, as by `PeftModel.from_pretrained`: an adapter's matrices get our names and rows."""
    paths = {file_name(f"{path}.weight"): path for path, layer in model.named_modules() if hasattr(layer, "lora_A")}
    for key in [key for key in state if key.startswith(prefix)]:
        module, is_lora, part = key.removeprefix(prefix).removeprefix("_orig_mod.").partition(".lora_")
        if is_lora and key.startswith(f"{prefix}_orig_mod.") and module in paths.values():  # Saved from a compiled one.
            state[f"{prefix}{module}.lora_{_with_adapter_name(part, model)}"] = state.pop(key)
        elif is_lora and (name := gguf_name(f"{module}.weight")) in paths:
            tensor = state.pop(key)
            size = interleaved_head(name, model, file_keys(model))
            tensor = tensor.flatten(1) if tensor.ndim > 2 else tensor
            is_rows = size and not part.startswith("A.")
            state[f"{prefix}{paths[name]}.lora_{_with_adapter_name(part, model)}"] = (
                interleaved(tensor, size) if is_rows else tensor
            )
        elif not is_lora and (name := gguf_name(module.replace(".base_layer.", "."))):
            _check_unchanged(model, name, state.pop(key))


def _check_unchanged(model: Mllama, name: str, tensor: Tensor) -> None:
    """For an adapter's tensor that is not LoRA. peft saves copies of the embeddings beside an adapter on either."""
    layer = {"token_embd.weight": model.token_embd, "output.weight": model.output}.get(name)
    stored = StoredTensor.computed(tensor.cpu().float, tuple(tensor.shape))
    if layer is None or stored.shape[1:] != (model.text_config.width,) or differs(stored, layer):
        raise ValueError(
            f"The adapter also changes {hf_name(name)}, which cannot be laid over a loaded model. Merge it in with "
            "`mllama-gguf convert --lora`."
        )


def _with_adapter_name(part: str, model: Any) -> str:
    """From "A.weight" to "A.default.weight". Some versions of peft do that only for the keys that they know."""
    matrix, *rest = part.split(".")
    if rest and rest[0] in model.peft_config:
        return part
    if len(model.peft_config) > 1:
        raise ValueError(
            "peft can load an adapter under transformers' names only as the model's first. pipe.load_lora_weights "
            "loads several."
        )
    return ".".join([matrix, *model.peft_config, *rest])
