"""What the planner chooses for a decoding step."""

import torch

from mllama_gguf.engine.batch import ForwardBatch, KeyValues, KVView
from mllama_gguf.mllama import planner


def steps_of(model, x, *, with_images=True):
    """Each step's back end, and the indices of its layers."""
    ids, kv, layers = torch.zeros(1, 1).long(), KeyValues(x, x), list(model.blk)
    view = KVView([kv] * len(layers), torch.ones(1, 1, 1).bool())
    steps, _ = planner.plan(model, ForwardBatch(ids, ids, view, view if with_images else None, None), x)
    return [(step.run.func.__module__.rpartition(".")[2], list(map(layers.index, step.layers))) for step in steps]


def image_graphs(model):
    """Of a model that is compiled whole: two for the embeddings, the projector's, and one for each kind of layer."""
    vision = {
        tuple(getattr(m, "qtype", None) for m in layer.children()) for layer in (*model.v.blk, *model.v.global_blk)
    }
    cross = {
        tuple(getattr(m, "qtype", None) for m in (layer.cross_attn_k_proj, layer.cross_attn_v_proj))
        for layer in model.cross_layers
    }
    return 3 + len(vision) + len(cross)
