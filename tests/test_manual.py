"""Every Python example in the manual runs as it is written, with small files under the names that it uses."""

import json
import shutil

import datasets
import peft
import pytest
import torch
from PIL import Image

import mllama_gguf
from mllama_gguf.diffusion import loader
from mllama_gguf.loaders.sources import DEMO
from support import diffusion, loose_files, smolvlm, tiny, training, vision_models
from support.flux import make_flux
from support.hub import files_in
from support.manual import ROOT, examples
from toy.reference import save_checkpoint

pytestmark = pytest.mark.slow

PAGES = ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))
FLUX_FILE, T5_FILE = "flux1-dev-Q4_K_S.gguf", "t5-v1_1-xxl-encoder-Q4_K_M.gguf"
Z_IMAGE_FILE, EDIT_FILE = "z-image-turbo-Q4_K_M.gguf", "Qwen-Image-Edit-2509-Q4_K_M.gguf"


def draws(example):
    return Z_IMAGE_FILE in example


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, hub):
    """The working folder, with the pictures and the MLlama files."""
    (folder := tmp_path / "work" / "examples").mkdir(parents=True)
    monkeypatch.chdir(folder := folder.parent)
    for name in "examples/red-circle.png", "dog.jpg", "before.png", "after.png", "page.png":
        Image.open(training.RED_CIRCLE).convert("RGB").save(name)
    for name in "model.gguf", "Llama-3.2-1B-Instruct-Q4_K_M.gguf":
        shutil.copy(DEMO, name)
    smolvlm.make(*(folder / f"{start}SmolVLM-256M-Instruct-Q8_0.gguf" for start in ("", "mmproj-")))
    hub.add("leafspark/Llama-3.2-11B-Vision-Instruct-GGUF", {"Llama-3.2-11B-Vision-Instruct.Q4_K_M.gguf": DEMO})
    hub.add("org/repo", {"model.gguf": DEMO})
    return folder


def for_converting(hub, folder, pipe):
    (folder / "tune").mkdir()
    save_checkpoint(tiny.seeded_model(tiny.Q4_K_M), tiny.CONFIGS[tiny.Q4_K_M], tiny.TOKENIZER, folder / "tune")
    hub.add("org/fine-tune", files_in(folder / "tune"))
    (folder / "model.gguf").unlink()
    return {}


def for_lora(hub, folder, pipe):
    peft.get_peft_model(pipe.model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    pipe.save_lora_weights("path/to/adapter")
    pipe.unload_lora_weights()
    hub.add("org/other", files_in(folder / "path/to/adapter"))
    batch = dict(training.labelled(pipe.processor))
    return {"labels": batch.pop("labels"), "batch": batch}


def for_load_model(hub, folder, pipe):
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
    answer = [{"role": "assistant", "content": [{"type": "text", "text": "A circle."}]}]
    row = {"images": [Image.open("dog.jpg")], "prompt": question, "completion": answer}
    return {"dataset": datasets.Dataset.from_list([row])}


SETUPS = {"converting.md": for_converting, "lora.md": for_lora, "load-model.md": for_load_model}
ELSEWHERE = "diffusers.md", "serving.md"  # Below, and among the server's tests.


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page.name not in ELSEWHERE], ids=lambda page: page.name
)
def test_a_pages_examples_run_in_turn(page, hub, folder, demo, graphs):
    names = {"pipe": demo, "weight": torch.randn(4, 256), "torch": torch, "json": json, "mllama_gguf": mllama_gguf}
    names |= {"MllamaPipeline": mllama_gguf.MllamaPipeline}
    names |= SETUPS[page.name](hub, folder, demo) if page.name in SETUPS else {}
    for example in examples(page):
        if not draws(example):
            exec(example.replace("max_memory={0:", 'max_memory={"cpu":'), names)
    assert names["pipe"]("What is in this image?", "dog.jpg", temperature=0).texts[0]


@pytest.fixture
def diffusion_files(hub, folder, tmp_path_factory, monkeypatch):
    """The small transformers have no published width, so their configurations are given to the loader."""
    z_image, edit = (loose_files.make(name, tmp_path_factory.mktemp(name)) for name in ("z-image", "qwen-edit"))
    make_flux(flux := tmp_path_factory.mktemp("flux"))
    encoder = edit.keywords["text_encoder"]
    for name, source in {
        Z_IMAGE_FILE: z_image.source,
        "Qwen3-4B-Q4_K_M.gguf": z_image.keywords["text_encoder"],
        "ae.safetensors": z_image.keywords["vae"],
        EDIT_FILE: edit.source,
        "Qwen2.5-VL-7B-Instruct-Q4_K_M.gguf": encoder,
        "mmproj-Qwen2.5-VL-7B-Instruct-F16.gguf": vision_models.files("qwen2vl")[1],
        "qwen_image_vae.safetensors": edit.keywords["vae"],
        FLUX_FILE: flux / "flux.gguf",
        T5_FILE: flux / "t5.gguf",
        "hidream.gguf": (hidream := diffusion.make("hidream", tmp_path_factory.mktemp("hidream"))),
    }.items():
        shutil.copy(source, name)
    hub.add("black-forest-labs/FLUX.1-dev", files_in(flux / "base"))
    hub.add("HiDream-ai/HiDream-I1-Dev", {"transformer/config.json": hidream.parent / "config.json"})
    configs = {Z_IMAGE_FILE: z_image.keywords["config"], EDIT_FILE: edit.keywords["config"]}
    configs[FLUX_FILE] = json.loads((flux / "base" / "transformer" / "config.json").read_bytes())
    monkeypatch.setattr(loader, "recognize", lambda keys, _: configs[keys.path.name])


def test_no_diffusion_example_splits_its_pipeline(diffusion_files, graphs, monkeypatch):
    """The meta device stands for a GPU, both where one is named and as the machine's default."""
    monkeypatch.setattr("mllama_gguf.packing.options.default_device", lambda: torch.device("meta"))
    names = {}
    for example in [*filter(draws, examples(PAGES[0])), *examples(ROOT / "docs" / "diffusers.md")]:
        before = names.get("pipe")
        exec(
            example.replace('"cuda"', '"meta"').replace("guidance_scale=0", "guidance_scale=0, height=32, width=32"),
            names,
        )
        if (pipe := names["pipe"]) is not before:
            models = [each for each in pipe.components.values() if isinstance(each, torch.nn.Module)]
            devices = {tensor.device.type for model in models for tensor in (*model.parameters(), *model.buffers())}
            assert devices == {"meta" if '"cuda"' in example else "cpu"}
            assert torch.uint8 in {weight.dtype for weight in pipe.transformer.parameters()}
    assert Image.open("fox.png").size == (32, 32)
