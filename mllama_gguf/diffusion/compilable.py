"""`make_compilable`: every check first, and then the changes."""

import traceback
from types import ModuleType
from typing import Any, TypeVar

import diffusers
from packaging.version import Version
from torch import nn

from mllama_gguf import internals
from mllama_gguf.diffusion.breaks import checked_remover
from mllama_gguf.diffusion.compiled_calls import BlockCalls, ModelCalls
from mllama_gguf.diffusion.float16 import guard_float16
from mllama_gguf.diffusion.layers import AdoptedLinear, Quantizer, adopt, is_diffusers_parameter
from mllama_gguf.diffusion.patches import OLDEST_DIFFUSERS, incompatible
from mllama_gguf.diffusion.projections import fuse_qkv_projections
from mllama_gguf.errors import warn_once
from mllama_gguf.packing.attention import use_attention
from mllama_gguf.packing.hooks import InstanceMethod
from mllama_gguf.packing.lora import allow_adapters, is_packed
from mllama_gguf.packing.offload import drop_hook_remains, refuse_compiled_groups
from mllama_gguf.quant.layers import (
    Kernels,
    Precision,
    QuantEmbedding,
    QuantLinear,
    check_kernels,
    check_precision,
    use_kernels,
    use_precision,
)

Model = TypeVar("Model", bound=nn.Module)

_COPIERS = {"from_transformer", "from_unet", "from_unet2d"}  # They build a ControlNet, or the like, from a model.


def make_compilable(model: Model, kernels: Kernels = "auto", *, precision: Precision = "auto") -> Model:
    """Make a model that diffusers loaded from GGUF compile whole, in place, and return it.

    Its GGUF layers become ours, over the same packed bytes, and it has `compile_repeated_blocks`. A model that has
    graph breaks of its own, such as HiDream, loses them. No class and no other instance changes. Calling it again only
    sets `kernels` and `precision`.

    Args:
        model: Such as `pipe.transformer`, with or without LoRA, before sequential or group offloading is enabled.
        kernels: "auto" uses the fast kernels on a CPU, which round activations to 8 bits.
            "torch" uses only plain operators, and rounds nothing.
        precision: "auto" lets those kernels run an image's matmuls and attention in int8, where weights have at most
            6.6 bits. "int8" does so for every type, and "full" for none.

    Raises:
        RuntimeError: The installed diffusers is one that this does not fit. The model is left as it was.
    """
    check_kernels(kernels)
    check_precision(precision)
    inner = internals.uncompiled(model)
    if not isinstance(inner, diffusers.ModelMixin):
        raise TypeError(f"Expected a diffusers model, such as pipe.transformer, got {type(inner).__name__}.")
    if Version(diffusers.__version__).release < Version(OLDEST_DIFFUSERS).release:
        raise incompatible("it is too old")
    remover = checked_remover(inner)
    packed = _packed_modules(inner)

    if packed:
        config = inner.hf_quantizer.quantization_config
        adopt(inner, kernels, inner.hf_quantizer.compute_dtype)
        inner.hf_quantizer = Quantizer(config)
        inner.is_quantized = False  # It only forbids `.to(dtype)`, and so `from_pipe`, which our layers allow.
    if not remover and not any(isinstance(module, AdoptedLinear) for module in inner.modules()):
        warn_once(f"make_compilable found no GGUF layer to change in this {type(inner).__name__}.")
        return model
    for layer in inner.modules():
        if isinstance(layer, AdoptedLinear):
            use_kernels(layer, kernels)
    prepare(inner, remover, kernels, precision)
    return model


def prepare(model: Any, remover: ModuleType | None, kernels: Kernels, precision: Precision) -> None:
    """The rest of `make_compilable`, for a model that has our layers."""
    use_precision(model, precision)
    drop_hook_remains(model)
    for module in model.modules():
        if hasattr(module, "processor"):
            use_attention(module, kernels, precision)
    if remover:
        remover.remove_breaks(model)
    if not internals.repeated_blocks(model):
        lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
        kinds = {type(block).__name__ for blocks in lists for block in blocks}
        internals.set_repeated_blocks(model, sorted(kind for kind in kinds if kind.endswith("Block")))
    if "compile_repeated_blocks" in vars(model):  # It has the rest already.
        return
    ModelCalls.install(model)
    model.compile_repeated_blocks = InstanceMethod(_compile_repeated_blocks, model)
    if hasattr(model, "fuse_lora"):
        model.fuse_lora = InstanceMethod(_fuse_lora, model)
    if hasattr(model, "fuse_qkv_projections"):
        model.fuse_qkv_projections = InstanceMethod(fuse_qkv_projections, model)
    model.register_forward_pre_hook(refuse_compiled_groups)
    for part in model.children():
        part.register_state_dict_pre_hook(_refuse_copying)
    if any(map(is_packed, model.modules())):
        guard_float16(model)
    allow_adapters(model)


def _refuse_copying(part: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Those methods load a part's state dict into dense layers. Only the caller tells that from offloading's use."""
    callers = set() if prefix else {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    if (copiers := callers & _COPIERS) and any(map(is_packed, part.modules())):
        raise ValueError(
            f"{min(copiers)} cannot copy this model's weights, which are packed. Call its dequantize() first, "
            "or build the new model without its weights."
        )


def _packed_modules(model: Any) -> list[nn.Module]:
    """Those that hold diffusers' packed tensors, or an error if they cannot be replaced."""
    packed = []
    for path, module in model.named_modules():
        own = *module.parameters(recurse=False), *module.buffers(recurse=False)
        tensors = list(filter(is_diffusers_parameter, own))
        if type(module).__name__ == "GGUFLinear" and not tensors and not module.weight.is_floating_point():
            raise incompatible(f"the packed weight of {path} is a {type(module.weight).__name__}, not a GGUFParameter")
        if not all(hasattr(tensor, "quant_type") and hasattr(tensor, "as_tensor") for tensor in tensors):
            raise incompatible("its GGUFParameter has no quant_type or no as_tensor")
        if tensors:
            packed.append(module)
    # These hooks hold on to the layers and parameters that would be replaced.
    hooked = any("forward" in vars(module) for module in packed if module is not model)
    if hooked or (packed and any(map(internals.group_offload_hook, model.modules()))):
        raise ValueError("Call make_compilable before enabling sequential or group offloading, or layerwise casting.")
    if packed and not hasattr(getattr(model, "hf_quantizer", None), "compute_dtype"):
        raise incompatible(
            "the model has no hf_quantizer.compute_dtype, as one loaded with a GGUFQuantizationConfig should"
        )
    return packed


def _compile_repeated_blocks(model: Any, *args: Any, **kwargs: Any) -> None:
    """Each mix of weight types is a variant of its block's class, and a file may hold more than dynamo allows."""
    type(model).compile_repeated_blocks(model, *args, **kwargs)
    for block in model.modules():
        if type(block).__name__ in internals.repeated_blocks(model):
            BlockCalls(kwargs.get("dynamic")).wrap(block)


def _fuse_lora(
    model: Any, lora_scale: float = 1.0, safe_fusing: bool = False, adapter_names: list[str] | None = None
) -> None:
    """peft would fail at the first packed layer, with the dense ones before it already changed."""
    for path, wrapper in model.named_modules():
        module = internals.children(wrapper).get("base_layer")
        if not isinstance(module, QuantLinear | QuantEmbedding):
            continue
        if set(internals.adapter_names(wrapper)) & set(adapter_names or wrapper.active_adapters):
            raise ValueError(
                f"Cannot fuse a LoRA into {path}, whose weight is packed as "
                f"{module.qtype.name}: packing the sum again would round much of the LoRA away. It applies unfused, "
                "and set_adapters sets its scale. To fuse it at full size, call the model's dequantize() first."
            )
    type(model).fuse_lora(model, lora_scale, safe_fusing, adapter_names)
