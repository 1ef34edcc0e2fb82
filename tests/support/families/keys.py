"""Turn diffusers' names and layouts back into a checkpoint's. Patterns are plain text; `^` is the start of a name."""

import torch

QKV = ("to_q", "to_k", "to_v")
ADDED_QKV = ("add_q_proj", "add_k_proj", "add_v_proj")
QK_NORMS = {".norm_q.": ".q_norm.", ".norm_k.": ".k_norm."}


def rename(state, table, under=""):
    """Make the table's replacements in order, each on the result of the last, in the names that have `under`."""
    renamed = {}
    for key, weight in state.items():
        name = f"^{key}"
        if under in name:
            for old, new in table.items():
                name = name.replace(old, new)
        renamed[name.removeprefix("^")] = weight
    assert len(renamed) == len(state)
    return renamed


def fuse(state, whole, parts, under=""):
    """Stack the rows of the layers `parts` as one layer, wherever the name has the pattern `under`."""
    fused, first = dict(state), f".{parts[0]}."
    for key in state:
        if first in key and under in f"^{key}":
            rows = [fused.pop(key.replace(first, f".{part}.")) for part in parts]
            fused[key.replace(first, f".{whole}.")] = torch.cat(rows)
    return fused


def fuse_streams(state):
    """A single block has q, k, v and the MLP's first layer in one matrix; a double block has q, k, v per stream."""
    state = rename(state, {".proj_mlp.": ".attn.proj_mlp."})
    state = fuse(state, "linear1", (*QKV, "proj_mlp"), "^single_")
    return fuse(fuse(state, "qkv", QKV), "added_qkv", ADDED_QKV)


def swap(state, *patterns):
    """Exchange the halves of the matching tensors: scale and shift, or value and gate."""
    return {
        key: torch.cat(weight.chunk(2)[::-1]) if any(pattern in f"^{key}" for pattern in patterns) else weight
        for key, weight in state.items()
    }


def mlp(ours, theirs, first="0", second="2"):
    """The renamings of an embedder's two layers."""
    return {f"{ours}.linear_1.": f"{theirs}.{first}.", f"{ours}.linear_2.": f"{theirs}.{second}."}


def feed_forward(ours, theirs, first="0", second="2"):
    """The renamings of the two layers of diffusers' FeedForward."""
    return {f"{ours}.net.0.proj.": f"{theirs}.{first}.", f"{ours}.net.2.": f"{theirs}.{second}."}
