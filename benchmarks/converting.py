"""`mllama-gguf convert` beside `llama-quantize`, and its files in the real Ollama.

python benchmarks/converting.py {speed,quality} PATH/TO/llama-quantize [--types Q4_K_M ...]
python benchmarks/converting.py in-ollama PATH/TO/ollama  # 0.20.7
"""

import math
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np
import torch
from PIL import Image
from torch import Tensor

import servers
from agreement import divergence, loss, prose_windows, scored_logits
from checkpoints import TEXT_11B, write_llama, write_mllama
from harness import ROOT, Rows, Run, at_most, equal, evict_pages, import_from, main, run
from mllama_gguf import MllamaPipeline, convert_checkpoint
from mllama_gguf.pipeline import client_of

MIXES = "F16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "Q3_K_M", "Q2_K"
TEXT = TEXT_11B | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "cross_attention_layers": [1, 4]}
VISION = {"hidden_size": 64, "intermediate_size": 256, "attention_heads": 4, "num_hidden_layers": 4}
VISION |= {"num_global_layers": 2, "intermediate_layers_indices": [1, 3], "vision_output_dim": 192}
PROMPTS = "what is in this image", "what is in this image?", "describe it"


def run_cold(command: list[object], out: Path) -> tuple[Run, int]:
    """From a cold start, since the source is as large as a machine's memory. Gives the size of `out`, too."""
    evict_pages(*filter(Path.is_file, out.parent.rglob("*")))
    done, size = run(*command, poll=0.05), out.stat().st_size
    out.unlink()
    return done, size


def speed(quantize: Path, *, types: Sequence[str] = ("Q4_K_M", "Q8_0", "Q4_0")) -> Rows:
    """The time and memory to convert a bfloat16 checkpoint of the 11B's shapes. It needs 45 GB of temporary files.

    llama.cpp cannot read MLlama, so it gets a `llama` with the same 40 layers of text matrices and no vision tower.
    The two sources are not on the disk together, so these are single runs that do not alternate.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, out, dense = Path(name, "checkpoint"), Path(name, "out.gguf"), Path(name, "dense.gguf")
        write_mllama(folder, TEXT_11B, {})
        ours = [
            run_cold([sys.executable, "-m", "mllama_gguf", "convert", folder, out, "--type", mix], out) for mix in types
        ]
        shutil.rmtree(folder)
        convert_checkpoint(write_llama(folder, TEXT_11B), dense, type="BF16")
        shutil.rmtree(folder)
        for mix, (done, size) in zip(types, ours, strict=True):
            theirs, _ = run_cold([quantize, dense, out, mix, torch.get_num_threads()], out)
            yield {
                "Type": mix,
                "File, GB": size / 1e9,
                "Peak GB": at_most(done.peak.resident / 1e9, 4),
                "Seconds": done.seconds,
                "llama-quantize": theirs.seconds,
                "Ratio": at_most(done.seconds / theirs.seconds, 2),
            }


def score(model: Path, count: int) -> tuple[Tensor, str]:
    """The scored logits of some windows of prose, and their perplexity."""
    pipe = MllamaPipeline.from_single_file(model, device="cpu")
    windows = prose_windows(pipe, count)
    logits = [scored_logits(pipe, window) for window in windows]
    return torch.cat(logits), f"{math.exp(sum(map(loss, logits, windows)) / count):.3f}"


def squared_errors(*models: Path) -> dict[str, np.ndarray]:
    """By format, `[matrices, models after the first]`: against the first, as the `gguf` package expands them."""
    dense, *files = ({tensor.name: tensor for tensor in gguf.GGUFReader(model).tensors} for model in models)
    errors = defaultdict(list)
    for name, source in dense.items():
        if len(source.shape) > 1:
            (qtype,) = {file[name].tensor_type for file in files}  # The mixes must be the same too.
            want = gguf.dequantize(source.data, source.tensor_type)
            values = (gguf.dequantize(file[name].data, qtype) for file in files)
            errors[qtype.name].append([np.square(each - want).sum(dtype=np.float64) for each in values])
    return {qtype: np.array(rows) for qtype, rows in errors.items()}


def quality(
    quantize: Path,
    *,
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    types: Sequence[str] = MIXES,
    windows: int = 4,
) -> Rows:
    """Each type's perplexity, KL divergence and squared error on trained weights, beside llama.cpp's.

    The default is the one SmolLM2 whose rows the K-quants all divide. Both programs start from the same BF16 file, and
    the fast kernels run both results. No matrix may have a larger error than llama.cpp's.
    """
    with tempfile.TemporaryDirectory() as name:
        dense, ours, theirs = (Path(name, f"{stem}.gguf") for stem in ("dense", "ours", "theirs"))
        (want, perplexity), formats = score(convert_checkpoint(model, dense, type="BF16"), windows), []
        yield {"Source": "BF16", "GB": dense.stat().st_size / 1e9, "Perplexity": perplexity}
        for mix in types:
            convert_checkpoint(dense, ours, type=mix, overwrite=True)
            run(quantize, dense, theirs, mix, torch.get_num_threads())
            row = {"Type": mix, "GB": ours.stat().st_size / 1e9}
            for who, file in ("Our", ours), ("llama.cpp's", theirs):
                logits, perplexity = score(file, windows)
                row |= {f"{who} perplexity": perplexity, f"{who} KL divergence": divergence(logits, want)}
            yield row
            formats += [(mix, *each) for each in squared_errors(dense, ours, theirs).items()]
    for mix, qtype, errors in formats:
        own, other = errors.T + np.finfo(float).tiny  # Both are 0 where the format is exact.
        row = {"Type": mix, "Format": qtype, "Matrices": len(errors)}
        yield row | {
            "Squared error over llama.cpp's": own.sum() / other.sum(),
            "At worst": at_most(max(own / other), 1),
        }


@torch.no_grad()
def first_tokens(program: Path, model: Path) -> tuple[int, float]:
    """For how many of `PROMPTS` Ollama's likeliest token is ours, and how far its 20 likeliest are from ours."""
    pipe, same, distances = MllamaPipeline.from_single_file(model, device="cpu", kernels="torch"), 0, []
    ids = {client_of(pipe).prompter.tokenizer.token_bytes(token): token for token in range(128000)}
    # Without keep_alive=0, the next request reuses a BOS that saw this image.
    fields = {"raw": True, "logprobs": True, "top_logprobs": 20, "keep_alive": 0, "options": {"num_ctx": 2048}}
    with servers.ollama(program, model) as server:
        for seed, prompt in enumerate(PROMPTS):
            pixels = np.random.RandomState(seed).randint(0, 256, (4, 4, 3), np.uint8)
            image = Image.fromarray(pixels).resize((1120, 1120))
            inputs = pipe.processor(text=f"<|image|>{prompt}", images=image)
            inputs["cross_attention_mask"].fill_(1)  # Unlike Meta's code, Ollama lets the BOS see the image after it.
            ours = pipe.model(**inputs).logits[0, -1].log_softmax(-1)
            (step,) = server.generate(f"[img-0]{prompt}", 1, images=[servers.encoded(image)], **fields)["logprobs"]
            theirs = {bytes(top["bytes"]): top["logprob"] for top in step["top_logprobs"]}
            same += int(ours.argmax()) == ids[max(theirs, key=theirs.get)]
            distances += [abs(ours[ids[token]].item() - logprob) for token, logprob in theirs.items() if token in ids]
    return same, float(np.mean(distances))


def in_ollama(program: Path) -> Rows:
    """Whether Ollama gives our first token about each of three images, from the files that we convert.

    The model is narrow and random, with the tile size and the image token's id that Ollama needs. The image fills a
    2 x 2 grid exactly, so Ollama's faults with empty tiles and aspect ids play no part. Its own conversion of the same
    checkpoint shows what the fault in the norms costs.
    """
    with tempfile.TemporaryDirectory() as name:
        checkpoint, theirs = write_mllama(Path(name, "checkpoint"), TEXT, VISION), Path(name, "theirs.gguf")
        import_from(ROOT / "examples", "toy.ollama").convert(str(program), checkpoint, theirs)
        same, distance = first_tokens(program, theirs)
        yield {"File": "Ollama's own F16", "Same first token": same, "Mean difference, nats": distance}
        for label, source, options in (
            ("That file, through convert", theirs, {}),
            ("F16", checkpoint, {"type": "F16"}),
            ("BF16, tower too", checkpoint, {"type": "BF16", "vision_type": "BF16"}),
            ("Q4_K_M, Q8_0 tower", checkpoint, {"type": "Q4_K_M", "vision_type": "Q8_0"}),
        ):
            ours = convert_checkpoint(source, Path(name, "ours.gguf"), overwrite=True, **options)
            same, distance = first_tokens(program, ours)
            yield {"File": label, "Same first token": equal(same, len(PROMPTS)), "Mean difference, nats": distance}


if __name__ == "__main__":
    raise SystemExit(main(speed, quality, in_ollama))
