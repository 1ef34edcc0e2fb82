"""LoRA adapters that peft writes for transformers' tiny MLlama."""

import peft
import torch

from support import noise_for, tiny

TEXT, IMAGE = "<|begin_of_text|><|image|>Hello", noise_for(1, 2)  # As in `support.logits`.


@torch.no_grad()
def make(folder, file=tiny.F16, scale=1.0, seed=0, with_embeddings=False, **settings):
    """Write an adapter into `folder`, and return the logits of transformers' model with it merged in."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(tiny.oracle(file), config)
    for name, parameter in model.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            parameter.add_(torch.randn_like(parameter) * 0.05)
    model.save_pretrained(folder, save_embedding_layers=with_embeddings or "embed_tokens" in config.target_modules)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("default", scale)
    return tiny.oracle_logits(model.merge_and_unload(), TEXT, [IMAGE])
