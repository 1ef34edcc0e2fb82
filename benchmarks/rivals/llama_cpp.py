"""llama.cpp, on the self-attention layers of an MLlama file, which is all of it that llama.cpp can run."""

import json
import subprocess
from pathlib import Path

import gguf

from mllama_gguf.loaders.files import open_gguf
from mllama_gguf.loaders.sources import Source

SIZES = "embedding_length", "feed_forward_length", "context_length", "attention.head_count", "attention.head_count_kv"


class Bench:
    """Each method gives tokens a second, by `llama-bench` with its defaults."""

    def __init__(self, program: Path, model: Path, threads: int) -> None:
        self._command = [program, "-m", model, "-t", threads, "-r", 1, "-o", "json"]
        self.version = "unknown"

    def decode(self, tokens: int) -> float:
        return self._run("-p", 0, "-n", tokens)

    def prefill(self, tokens: int) -> float:
        return self._run("-p", tokens, "-n", 0)

    def _run(self, *flags: object) -> float:
        run = subprocess.run([*map(str, [*self._command, *flags])], check=True, capture_output=True, text=True)
        (result,) = json.loads(run.stdout)
        self.version = f"build {result['build_number']} ({result['build_commit']})"
        return result["avg_ts"]


def write_text_layers(model: Path, out: Path) -> None:
    """The same bytes as text without an image reads, and no vocabulary."""
    file = open_gguf(Source(model), disable_mmap=False)
    keys = file.metadata.values
    kept = [i for i in range(keys["mllama.block_count"]) if i not in keys["mllama.attention.cross_attention_layers"]]
    vocabulary = file.tensors["output.weight"].shape[0]

    writer = gguf.GGUFWriter(out, "llama")
    for name in SIZES:
        writer.add_uint32(f"llama.{name}", keys[f"mllama.{name}"])
    writer.add_block_count(len(kept))
    writer.add_vocab_size(vocabulary)
    writer.add_layer_norm_rms_eps(keys["mllama.attention.layer_norm_rms_epsilon"])
    writer.add_rope_freq_base(keys["mllama.rope.freq_base"])
    writer.add_tokenizer_model("none")

    prefixes = {f"blk.{old}.": f"blk.{new}." for new, old in enumerate(kept)}
    prefixes |= {name: name for name in ("token_embd.", "output.", "output_norm.", "rope_freqs.")}
    for name, tensor in file.tensors.items():
        for old, new in prefixes.items():
            if name.startswith(old) and len(tensor.shape) == 1:
                writer.add_tensor(name.replace(old, new), tensor.floats().numpy())
            elif name.startswith(old):
                rows = vocabulary if old == "token_embd." else None
                writer.add_tensor(name.replace(old, new), tensor.packed()[:rows].numpy(), raw_dtype=tensor.qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
