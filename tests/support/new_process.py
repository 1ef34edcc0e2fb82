"""Loads what was saved, each time in a process that has not imported our package, and stores what it computes.

Its argument is a file of jobs by name, each a function's name and its keywords. The results replace them.
"""

import multiprocessing
import sys
import traceback

import diffusers
import torch
from diffusers.modular_pipelines import ComponentSpec

TRUST = {"trust_remote_code": True}


def packed_state(model):
    return type(model).__name__, {name: each.clone() for name, each in model.state_dict().items()}


def _draw(pipe, call):
    from mllama_gguf.quant.layers import QuantLinear, use_kernels
    from support.loose_files import draw, fit_pipelines

    fit_pipelines(setattr)
    for model in (part for part in pipe.components.values() if isinstance(part, torch.nn.Module)):
        for layer in (module for module in model.modules() if isinstance(module, QuantLinear)):
            use_kernels(layer, "torch")
    return type(pipe).__name__, draw(pipe, call)


def diffusers_pipeline(source, call):
    return _draw(diffusers.DiffusionPipeline.from_pretrained(source, **TRUST), call)


def our_pipeline(source, call):
    from mllama_gguf import load_pipeline

    return _draw(load_pipeline(source), call)


def mllama_pipeline(source, prompt):
    pipe = diffusers.DiffusionPipeline.from_pretrained(source, **TRUST)
    return type(pipe).__name__, pipe.config.max_length, pipe(prompt, max_new_tokens=6, temperature=0).texts


def auto_model(source, **keywords):
    return packed_state(diffusers.AutoModel.from_pretrained(source, **keywords, **TRUST))


def component_spec(source, **keywords):
    return packed_state(ComponentSpec("model", pretrained_model_name_or_path=source, **keywords).load(**TRUST))


def _run(job, keywords, path):
    assert "mllama_gguf" not in sys.modules
    try:
        result = globals()[job](**keywords)
    except Exception:
        result = traceback.format_exc()
    torch.save(result, path)


if __name__ == "__main__":
    torch.set_num_threads(1)
    # A fork for each job saves importing the libraries again.
    diffusers.WanPipeline, diffusers.QwenImagePipeline, diffusers.ZImagePipeline, diffusers.Flux2KleinPipeline  # noqa: B018
    context, results = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn"), {}
    for name, (job, keywords) in torch.load(path := sys.argv[1], weights_only=False).items():
        (process := context.Process(target=_run, args=(job, keywords, path))).start()
        process.join()
        results[name] = (
            f"It ended with {process.exitcode}." if process.exitcode else torch.load(path, weights_only=False)
        )
    torch.save(results, path)
