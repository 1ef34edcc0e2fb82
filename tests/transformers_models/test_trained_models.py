"""Trained weights, converted by llama.cpp's own converter, against transformers on the original checkpoints.

With `-s` it prints the answers and the KL divergence.
"""

import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers

from mllama_gguf import load_model
from mllama_gguf.quant import QuantLinear
from support import downloads, llama, relative_error

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "smolvlm.py"
PHOTOGRAPHS = {"astronaut.png": "woman", "chelsea.png": "cat", "coffee.png": "coffee"}  # What an answer must mention.
READ = "What does this page say?"
GREEDY = {"do_sample": False, "max_new_tokens": 32}
CHAT = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}


@pytest.fixture(scope="module")
def original():
    return downloads.checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="module")
def files(original, convert, tmp_path_factory):
    """The text file of each type, with a projector of that type beside it."""
    texts = {kind: tmp_path_factory.mktemp(kind) / f"SmolVLM-{kind}.gguf" for kind in ("F16", "Q8_0")}
    flags = {file: f"--outtype {kind.lower()}" for kind, file in texts.items()}
    convert(original, flags | {file.with_name(f"mmproj-{file.name}"): f"{flags[file]} --mmproj" for file in flags})
    return texts


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return downloads.scikit_images(tmp_path_factory.mktemp("images"), [*PHOTOGRAPHS, "page.png"])


def batches(processor, images):
    """The photographs at one tile each, and the page at the processor's own size."""

    def chat(name, question):
        content = [{"type": "image", "path": str(images[name])}, {"type": "text", "text": question}]
        return [{"role": "user", "content": content}]

    chats, small = [chat(name, "Describe this image.") for name in PHOTOGRAPHS], {"size": {"longest_edge": 512}}
    photographs = processor.apply_chat_template(chats, processor_kwargs=small, **CHAT)
    return photographs, processor.apply_chat_template(chat("page.png", READ), **CHAT)


@pytest.fixture(scope="module")
def references(original, images):
    """For each batch, the original processor's inputs, and the original model's answers with their logits."""
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(original, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(original, backend="pil")
    with_logits = {"return_dict_in_generate": True, "output_logits": True}
    return [(inputs, model.generate(**inputs, **GREEDY, **with_logits)) for inputs in batches(processor, images)]


def answers(model, processor, inputs, **options):
    return processor.batch_decode(model.generate(**inputs, **GREEDY, **options)[:, inputs.input_ids.shape[1] :])


def test_smolvlm_in_f16_gives_the_originals_inputs_and_answers(files, images, references):
    model, processor = load_model(files["F16"], device="cpu", kernels="torch")
    for ours, (theirs, want) in zip(batches(processor, images), references, strict=True):
        torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)
        assert model.generate(**ours, **GREEDY).tolist() == want.sequences.tolist()


def test_smolvlm_in_q8_0_on_the_native_kernels_stays_near_the_original(files, references):
    model, processor = load_model(files["Q8_0"], device="cpu")
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    assert all(isinstance(layer, QuantLinear) and layer.native and layer.qtype.name == "Q8_0" for layer in layers)
    for word, text in zip(PHOTOGRAPHS.values(), answers(model, processor, references[0][0]), strict=True):
        print(text)
        assert word in text

    divergences = []
    for inputs, want in references:
        with torch.no_grad():  # Each step is given the original's answer so far.
            forced = {**inputs, "input_ids": want.sequences[:, :-1], "attention_mask": None}
            ours = model(**forced, logits_to_keep=len(want.logits)).logits.log_softmax(-1)
        theirs = torch.stack(want.logits, dim=1).log_softmax(-1)
        divergences.append((theirs.exp() * (theirs - ours)).sum(-1).flatten())
    divergence = torch.cat(divergences)
    print(f"KL divergence over {len(divergence)} tokens: mean {divergence.mean():.4f}, maximum {divergence.max():.4f}")
    assert divergence.mean() < 0.01
    assert divergence.max() < 0.1


def test_smolvlms_answers_in_int8_stay_near_those_in_full_precision(files, references):
    fast, full = (load_model(files["F16"], device="cpu", precision=precision)[0] for precision in ("auto", "full"))
    inputs, want = references[0]
    forced = {**inputs, "input_ids": want.sequences[:, :-1], "attention_mask": None, "logits_to_keep": len(want.logits)}
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        ours, theirs = (model(**forced).logits.log_softmax(-1) for model in (fast, full))
    assert 0 < (theirs.exp() * (theirs - ours)).sum(-1).mean(-1).max() < 0.002


def test_the_example_reads_a_scanned_page(files, images, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(files["Q8_0"]), str(images["page.png"]), READ])
    runpy.run_path(str(EXAMPLE))
    print(text := capsys.readouterr().out)
    assert "Region-based segmentation" in text


def test_smolvlms_tower_and_decoder_compile_whole(files, images, dynamo):
    model, processor = load_model(files["F16"], device="cpu", precision="full")  # So that the answers can be equal.
    inputs = batches(processor, images)[0]
    want = answers(model, processor, inputs)
    model.model.vision_model.compile(fullgraph=True)
    model.model.text_model.compile(fullgraph=True)
    assert answers(model, processor, inputs, cache_implementation="static") == want
    assert dynamo() == 3  # The tower, the prompt and a step.


@pytest.fixture(scope="module")
def smollm2(convert, tmp_path_factory):
    """Its F16 file, and the dense model with its tokenizer."""
    folder, file = downloads.checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path_factory.mktemp("lm") / "m.gguf"
    convert(folder, {file: "--outtype f16"})
    dense = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return file, dense, transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")


def test_lm_eval_scores_smollm2_as_it_does_the_dense_model(smollm2):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    def scores(model, tokenizer):
        lm = HFLM(model, tokenizer=tokenizer, batch_size=2, max_length=64)
        requests = {
            "loglikelihood": [("The capital of France is", f" {city}") for city in ("Paris", "Rome", "a big apple")],
            "loglikelihood_rolling": [(llama.TEXT * 2,)],
            "generate_until": [("One, two, three,", {"until": ["."], "max_gen_toks": 8})],
        }
        return [getattr(lm, kind)([Instance(kind, {}, each, 0) for each in asked]) for kind, asked in requests.items()]

    (choices, text, answer), want = scores(*load_model(smollm2[0], device="cpu")), scores(*smollm2[1:])
    assert [(pytest.approx(score, abs=1e-3), is_greedy) for score, is_greedy in choices] == want[0]
    assert (text, answer) == (pytest.approx(want[1], rel=1e-4), want[2])
    assert choices[0][0] > choices[1][0]


def test_smollm2_gives_the_originals_ids_logits_and_answers(smollm2):
    file, dense, theirs = smollm2
    model, tokenizer = load_model(file, device="cpu", kernels="torch")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    chats = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", llama.TEXT)]
    inputs = tokenizer.apply_chat_template(chats, padding=True, **CHAT)
    torch.testing.assert_close(dict(inputs), dict(theirs.apply_chat_template(chats, padding=True, **CHAT)))
    real = inputs.attention_mask.bool()
    assert relative_error(model(**inputs).logits[real], dense(**inputs).logits[real]) < 1e-4
    output, want = (each.generate(**inputs, max_new_tokens=12) for each in (model, dense))
    assert output.tolist() == want.tolist()
    assert "Paris" in tokenizer.decode(output[0])
