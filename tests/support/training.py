"""A batch to train on, and the same LoRA on our model and on transformers'."""

from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file

from support import noise_for, tiny

EXAMPLES = Path(__file__).parents[2] / "examples"
RED_CIRCLE = str(EXAMPLES / "red-circle.png")
TEXTS = ["<|begin_of_text|>Look: <|image|>Hi", "<|begin_of_text|><|image|>A longer caption."]
IMAGES = [[noise_for(1, 2)], [noise_for(1, 1)]]


def labelled(processor, texts=TEXTS, images=IMAGES):
    inputs = processor(images, texts, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt")
    inputs["labels"] = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
    return inputs


def oracle_batch(*given):
    """transformers fails on the image token as a label."""
    inputs = labelled(processor := tiny.oracle_processor(), *given)
    inputs["labels"][inputs.input_ids == processor.image_token_id] = -100
    return inputs


def adapted(model, **settings):
    """Neither matrix starts at zero, so that both get a gradient."""
    defaults = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **defaults | settings))


def without_records(folder):
    """Make peft's adapter one that does not record its order of rows."""
    tensors = load_file(path := folder / "adapter_model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items() if tensor.numel()}
    save_file(tensors, path)
    return folder


def gradients(model, inputs):
    """The loss, and each trainable weight's gradient."""
    model.zero_grad()
    (loss := model(**inputs).loss).backward()
    return loss.detach(), {name: each.grad.clone() for name, each in model.named_parameters() if each.requires_grad}


def saved_bytes(run):
    """What autograd keeps for the backward pass, apart from parameters."""
    storages = {}

    def keep(tensor):
        if not isinstance(tensor, torch.nn.Parameter) and tensor.dtype != torch.uint8:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in storages.values())
