"""`load_pipeline` with a base, from a folder and from the Hub."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import save_file

from mllama_gguf import load_pipeline
from support import transformer_files, vaes
from support.encoders import write_t5
from support.families import FAMILIES
from support.flux import FLUX, clip, clip_tokenizer, make_flux
from support.hub import files_in
from support.loose_files import prefixed, write_as_sd_cpp

STORED = Path(__file__).parents[1] / "data" / "stored" / "29ad8aa" / "pipelines"
EXACT = {"atol": 1e-4, "rtol": 0}


def clip_state(model):
    """Under the names that checkpoints have."""
    own = ("text_model.", "text_projection.")
    return {"text_model." * (not name.startswith(own)) + name: each for name, each in model.state_dict().items()}


def draw(pipe):
    pipe.set_progress_bar_config(disable=True)
    size = {"height": 16, "width": 16, "num_inference_steps": 2, "output_type": "pt"}
    return pipe("a cat on the mat", generator=torch.Generator().manual_seed(0), **size).images


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """A folder with `base/` and the loose files, the dense pipeline, and its picture."""
    folder = tmp_path_factory.mktemp("flux")
    twin = make_flux(folder)
    return folder, twin, draw(twin)


def edit_index(base, **entries):
    index = json.loads((path := base / "model_index.json").read_bytes())
    path.write_text(json.dumps(index | entries), encoding="utf-8")


def weights_fetched(hub):
    return sorted(name for name in hub.downloads if not name.endswith(".json"))


def test_another_family_needs_a_base(flux):
    folder, twin, _ = flux
    with pytest.raises(ValueError, match=r"flux\.gguf is a FluxTransformer2DModel, whose pipeline needs base="):
        load_pipeline(folder / "flux.gguf", config=json.loads(twin.transformer.to_json_string()))


def test_no_replaced_component_is_downloaded(flux, hub):
    folder, _, want = flux
    unwanted = {
        "flux1-dev.safetensors": b"",
        "text_encoder/pytorch_model.bin": b"",
        "text_encoder/model.fp16.safetensors": b"",
    }
    hub.add("org/base", files_in(folder / "base") | unwanted)
    hub.add("org/flux", {"flux-Q8_0.gguf": folder / "flux.gguf"}, revision="v2")
    hub.add("org/t5", {"t5-Q8_0.gguf": folder / "t5.gguf", "config.json": b"{}"})
    hub.add("org/ae", {"split/vae/ae.safetensors": folder / "ae.safetensors"})
    keywords = {"base": "org/base", "text_encoder_2": "org/t5", "revision": "v2", "kernels": "torch"}
    pipe = load_pipeline("org/flux:Q8_0", vae="org/ae/split/vae/ae.safetensors", **keywords)
    torch.testing.assert_close(draw(pipe), want, **EXACT)
    own = ["flux-Q8_0.gguf", "split/vae/ae.safetensors", "t5-Q8_0.gguf"]
    assert weights_fetched(hub) == [*own, "text_encoder/model.safetensors"]
    assert not [name for name in hub.downloads if name.startswith("tokenizer_2/")]

    hub.requests.clear()
    link = f"{hub.url}/org/ae/resolve/main/split/vae/ae.safetensors?download=true"
    pipe = load_pipeline("org/flux:Q8_0", vae=link, local_files_only=True, **keywords | {"base": "hf://org/base"})
    torch.testing.assert_close(draw(pipe), want, **EXACT)
    assert not hub.requests


def test_a_whole_checkpoint_leaves_the_base_only_its_small_files(flux, hub, tmp_path):
    folder, twin, want = flux
    hub.add("org/base", files_in(folder / "base"))
    state = prefixed("model.diffusion_model.", FAMILIES[FLUX].original(twin.transformer.state_dict()))
    state |= prefixed("first_stage_model.", vaes.original(twin.vae))
    projection = {"text_projection.weight": torch.randn(64, 64)}  # Which Flux does without.
    state |= prefixed("text_encoders.clip_l.transformer.", clip_state(twin.text_encoder) | projection)
    state |= prefixed("text_encoders.t5xxl.transformer.", twin.text_encoder_2.state_dict())
    whole = write_as_sd_cpp(tmp_path / "whole.gguf", state)
    torch.testing.assert_close(draw(load_pipeline(whole, base="org/base", kernels="torch")), want, **EXACT)
    parts = dict.fromkeys(["text_encoder", "text_encoder_2", "vae"], whole)
    pipe = load_pipeline(folder / "flux.gguf", base="org/base", kernels="torch", **parts)
    torch.testing.assert_close(draw(pipe), want, **EXACT)
    assert not weights_fetched(hub)

    other = vaes.dense("flux", latent_channels=8)
    assert load_pipeline(whole, base="org/base", vae=other).vae is other


def test_clip_is_fitted_to_the_pipeline(flux, tmp_path):
    """SD 2's checkpoint has a layer more than its pipeline, and SD3's CLIP-L has no projection."""
    folder, twin, want = flux
    deeper = clip_state(clip(layers=2)) | clip_state(twin.text_encoder)
    save_file(deeper, path := tmp_path / "clip_l.safetensors")
    pipe = load_pipeline(folder / "flux.gguf", base=folder / "base", text_encoder=path, kernels="torch")
    torch.testing.assert_close(draw(pipe), want, **EXACT)

    base = shutil.copytree(folder / "base", tmp_path / "base")
    edit_index(base, text_encoder=["transformers", "CLIPTextModelWithProjection"])
    pipe, ids = load_pipeline(base, text_encoder=path, kernels="torch"), torch.tensor([[0, 9, 5]])
    torch.testing.assert_close(pipe.text_encoder(ids).text_embeds, twin.text_encoder(ids).pooler_output, **EXACT)


def test_a_wrong_part_is_refused_before_the_bases_weights_are_fetched(flux, hub, loose, tmp_path):
    folder, _, _ = flux
    hub.add("org/base", files_in(folder / "base"))
    write_t5(narrow := tmp_path / "narrow.gguf", 64)
    write_t5(umt5 := tmp_path / "umt5.gguf", 96, umt5=True)
    for part, message in [
        ({"text_encoder_2": narrow}, "is a t5 of width 64, and the pipeline needs a t5 of width 96"),
        ({"text_encoder_2": umt5}, "is a umt5 of width 96, and the pipeline needs a t5"),
        ({"text_encoder": folder / "t5.gguf"}, "is a t5 of width 96, and the pipeline needs a clip"),
        ({"vae": loose("z-image").keywords["vae"]}, "this is not the AutoencoderKL that the pipeline needs"),
        ({"vae": vaes.dense("flux")}, "vae has 16 latent channels, and the pipeline needs 8"),
        ({"pipeline": "FluxControlNetPipeline"}, "also needs controlnet=, which its base does not have"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_pipeline(folder / "flux.gguf", base="org/base", **part)
    with pytest.raises(ValueError, match="does not fit the FluxTransformer2DModel"):
        load_pipeline(loose("z-image").source, base="org/base")
    assert not weights_fetched(hub)


def test_the_bases_parts_take_the_variant_the_device_and_the_dtype(flux, hub, tmp_path):
    folder, twin, _ = flux
    twin.save_pretrained(tmp_path / "base", variant="fp16", max_shard_size="1MB")
    hub.add("org/base", files_in(tmp_path / "base"))
    with pytest.raises(FileNotFoundError, match="Pass variant='fp16'"):
        load_pipeline(folder / "flux.gguf", base="org/base")
    pipe = load_pipeline(folder / "flux.gguf", base="org/base", variant="fp16", device="meta", dtype="bfloat16")
    models = pipe.vae, pipe.text_encoder, pipe.text_encoder_2, pipe.transformer
    assert {(model.device.type, model.dtype) for model in models} == {("meta", torch.bfloat16)}


def test_a_base_runs_none_of_its_code(flux, tmp_path):
    base = shutil.copytree(flux[0] / "base", tmp_path / "base")
    edit_index(base, vae=["own", "OwnVae"])
    (base / "vae" / "own.py").write_text("raise SystemExit", encoding="utf-8")
    with pytest.raises(ValueError, match=r"own\.OwnVae, which is none of diffusers'.*pass it as vae="):
        load_pipeline(flux[0] / "flux.gguf", base=base, trust_remote_code=True)
    assert load_pipeline(flux[0] / "flux.gguf", base=base, vae=flux[1].vae).vae is flux[1].vae


def test_a_component_that_the_base_only_lists_is_missing(flux, tmp_path):
    folder, _, want = flux
    base = shutil.copytree(folder / "base", tmp_path / "base", ignore=shutil.ignore_patterns("*_2"))
    with pytest.raises(ValueError, match="also needs text_encoder_2=, which its base does not have"):
        load_pipeline(folder / "flux.gguf", base=base)
    pipe = load_pipeline(folder / "flux.gguf", base=base, text_encoder_2=folder / "t5.gguf", kernels="torch")
    torch.testing.assert_close(draw(pipe), want, **EXACT)


def test_a_whole_checkpoint_with_a_unet_and_two_clips(tmp_path, monkeypatch):
    name, config = "UNet2DConditionModel", FAMILIES["UNet2DConditionModel"].config
    monkeypatch.setitem(config, "cross_attention_dim", 192)
    monkeypatch.setitem(config, "projection_class_embeddings_input_dim", 128 + 6 * 16)
    twin = diffusers.StableDiffusionXLPipeline(
        vaes.dense("flux", latent_channels=4, use_quant_conv=True, use_post_quant_conv=True, shift_factor=None),
        clip(layers=2),
        clip(transformers.CLIPTextModelWithProjection, 2, 128),
        clip_tokenizer(),
        clip_tokenizer(),
        transformer_files.dense(name),
        diffusers.EulerDiscreteScheduler(steps_offset=1),
        feature_extractor=transformers.CLIPImageProcessorPil(),
        force_zeros_for_empty_prompt=False,
    )
    twin.save_pretrained(base := tmp_path / "base")
    edit_index(base, feature_extractor=["transformers", "CLIPFeatureExtractor"])
    for path in base.glob("*/*.safetensors"):
        path.unlink()
    state = prefixed("model.diffusion_model.", FAMILIES[name].original(twin.unet.state_dict()))
    state |= prefixed("first_stage_model.", vaes.original(twin.vae))
    state |= prefixed("cond_stage_model.transformer.", clip_state(twin.text_encoder))
    state |= prefixed("cond_stage_model.1.transformer.", clip_state(twin.text_encoder_2))
    pipe = load_pipeline(write_as_sd_cpp(tmp_path / "sdxl.gguf", state), base=base, kernels="torch")
    torch.testing.assert_close(draw(pipe), draw(twin), **EXACT)
    pipe.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(draw(load_pipeline(tmp_path / "saved", kernels="torch")), draw(twin), **EXACT)


def test_flux_2_takes_the_tokenizer_of_mistrals_file(tmp_path):
    base = shutil.copytree(STORED / "mistral", tmp_path / "base", ignore=shutil.ignore_patterns("tokenizer*"))
    edit_index(base, tokenizer=["transformers", "PixtralProcessor"])
    pipe = load_pipeline(base, text_encoder=base / "text_encoder")
    assert type(pipe.tokenizer).__name__ == "TekkenTokenizer"


@pytest.mark.parametrize("name", ["t5", "llama", "mistral", "qwen3", "qwen2vl", "gemma3"])
def test_what_an_earlier_release_saved(name):
    pipe, index = load_pipeline(STORED / name), json.loads((STORED / name / "model_index.json").read_bytes())
    assert type(pipe).__name__ == index["_class_name"]
    for role, part in pipe.components.items():
        assert (None if part is None else type(part).__name__) == index[role][1]


def test_a_base_gives_its_second_expert_and_its_settings(loose, tmp_path):
    files = loose("wan2.2")
    files.twin.save_pretrained(tmp_path)
    pipe = load_pipeline(files.source, base=tmp_path, kernels="torch")
    torch.testing.assert_close(files.draw(pipe), files.draw(files.twin), **EXACT)
    with pytest.raises(ValueError, match="is the low-noise expert"):
        load_pipeline(files.keywords["transformer_2"], base=tmp_path)
