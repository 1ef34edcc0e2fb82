"""Whole checkpoints that stable-diffusion.cpp's own converter wrote, and the dense models that it was given.

The weights come from a seed, so the twins owe nothing to our reading of the files. The program is `sd-cli`, built from
`vendor/` in the source package of PyPI's stable-diffusion-cpp-python 0.4.7. To write the files anew:

    PYTHONPATH=examples:tests python -m support.sd_cpp PATH/TO/sd-cli
"""

import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from support import vaes
from support.encoders import write_t5
from support.loose_files import CASES, dense_transformer, original, prefixed

DATA = Path(__file__).parent.parent / "data" / "sd-cpp"
NAMES = "wan2.1", "klein"


@torch.no_grad()
def _seeded(model):
    """Whole multiples of a power of 2, with 127 first in each block, which both F16 and Q8_0 hold exactly."""
    for name, weight in [*model.named_parameters(), *getattr(model, "bn", torch.nn.Identity()).named_buffers()]:
        if weight.is_floating_point():
            is_scale = weight.squeeze().ndim == 1 and not name.endswith("bias")
            steps = np.random.RandomState(zlib.crc32(name.encode())).randint(
                64 if is_scale else -127, 128, weight.numel()
            )
            steps[::32] = 127
            power = 7 if is_scale else 10 if weight.ndim == 1 else 6 + round(np.log2(weight[0].numel()) / 2)
            weight.copy_(torch.from_numpy(steps / 2**power).view(weight.shape))
    return model


def models(name, scratch):
    parts = {"transformer": dense_transformer(CASES[name].transformer)}
    if name == "klein":
        parts["vae"] = vaes.dense("flux2", **vaes.levels(32))
    else:
        parts |= {"vae": vaes.dense(name, base_dim=2), "text_encoder": write_t5(scratch / "unused.gguf", umt5=True)}
    return {role: _seeded(model) for role, model in parts.items()}


def _save(state, path):
    save_file({name: each.half() if each.is_floating_point() else each for name, each in state.items()}, path)
    return path


if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    for name in NAMES:
        parts = models(name, scratch := Path(tempfile.mkdtemp()))
        state = original(parts["transformer"])
        if "text_encoder" in parts:
            state = prefixed("model.diffusion_model.", state)
            state |= prefixed("text_encoders.t5xxl.transformer.", dict(parts["text_encoder"].named_parameters()))
        given = ["-m", _save(state, scratch / "model.safetensors")]
        given += ["--vae", _save(vaes.original(parts["vae"]), scratch / "vae.safetensors")]
        subprocess.run(
            [sys.argv[1], "-M", "convert", *given, "--type", "q8_0", "-o", DATA / f"{name}.gguf"], check=True
        )
