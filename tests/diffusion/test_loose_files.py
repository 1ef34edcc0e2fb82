"""`load_pipeline` with no base, against the dense pipelines that the models' repositories hold."""

import shutil
import socket

import accelerate
import diffusers
import pytest
import torch
import transformers
from safetensors.torch import save_file

from mllama_gguf import load_pipeline
from mllama_gguf.diffusion.recipes import RECIPES
from mllama_gguf.diffusion.vae import checked_vae
from mllama_gguf.loaders import FileOptions, open_model
from support import loose_files, sd_cpp, vaes, vision_models
from support.families import PUBLISHED
from support.files import rewrite
from support.loose_files import CASES, original, prefixed, write_as_sd_cpp
from support.transformer_files import write_hollow, write_model

EXACT = {"atol": 1e-4, "rtol": 0}
FAMILIES = ["z-image", "klein", "qwen-edit", "wan2.2"]


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network."))


def models(pipe):
    return {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}


def settings(part):
    plain = {name: list(value) if isinstance(value, tuple) else value for name, value in part.config.items()}
    return {name: value for name, value in plain.items() if not name.startswith("_")}


@pytest.mark.parametrize("name", CASES)
def test_it_draws_what_its_dense_twin_draws(loose, name):
    files = loose(name)
    pipe, want = files.load(), files.draw(files.twin)
    assert type(pipe) is type(files.twin)
    assert settings(pipe.scheduler) == settings(files.twin.scheduler)
    for role, model in models(pipe).items():
        assert any(weight.dtype == torch.uint8 for weight in model.parameters()) == (role != "vae")
    torch.testing.assert_close(files.draw(pipe), want, **EXACT)
    assert (files.draw(pipe, "the 1234 apples") - want).abs().max() > 1e-3

    other = getattr(diffusers, files.case.other).from_pipe(pipe)
    assert other.transformer is pipe.transformer
    assert all(model is getattr(pipe, role) for role, model in models(other).items())
    assert getattr(other, "transformer_2", None) is getattr(pipe, "transformer_2", None)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_whole_checkpoint_gives_every_part(loose, name, tmp_path):
    files = loose(name)
    twin, state = files.twin, prefixed("vae.", vaes.original(files.twin.vae))
    if name == "wan2.2":
        state |= prefixed("model.high_noise_diffusion_model.", original(twin.transformer))
        state |= prefixed("text_encoders.umt5xxl.transformer.", twin.text_encoder.state_dict())
    state |= prefixed("model.diffusion_model.", original(getattr(twin, "transformer_2", twin.transformer)))
    path = write_as_sd_cpp(tmp_path / "whole.gguf", state)
    if name == "wan2.2":
        with pytest.raises(ValueError, match=r"also needs tokenizer= \(.* is in Wan-AI/Wan2.2-T2V-A14B-Diffusers\)"):
            files.load(path, without=["vae", "transformer_2", "text_encoder"])
        twin.tokenizer.save_pretrained(tmp_path / "words")
        pipe = files.load(path, without=["vae", "transformer_2", "text_encoder"], tokenizer=tmp_path / "words")
    else:
        pipe = files.load(path, without=["vae"])
    torch.testing.assert_close(files.draw(pipe), files.draw(twin), **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, "qwen", "wan2.2-5b"])
def test_it_compiles_with_no_break(loose, name, dynamo):
    files = loose(name)
    pipe = files.load()
    denoisers = [model for role, model in models(pipe).items() if role.startswith("transformer")]
    for model in denoisers:
        model.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(files.draw(pipe), files.draw(files.twin), **EXACT)
    assert dynamo() >= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["z-image", "klein", "qwen", "wan2.1"])
def test_its_encoder_compiles_with_no_break(loose, name, dynamo):
    files = loose(name)
    (pipe := files.load()).text_encoder.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(files.draw(pipe), files.draw(files.twin), **EXACT)
    assert dynamo() >= 1


def shapes(state):
    return {name: tuple(weight.shape) or (1,) for name, weight in state.items()}


@pytest.mark.parametrize("name", vaes.VAES)
def test_a_vae_of_the_published_size_gets_the_published_configuration(name, tmp_path):
    kind, _, config = vaes.VAES[name]
    with torch.device("meta"):
        want = getattr(diffusers, kind)(**config)
    folded = {key: each.flatten(0, 1) if each.ndim == 5 else each for key, each in vaes.original(want).items()}
    file = open_model(write_hollow(tmp_path / "vae.gguf", shapes(folded)), FileOptions())
    model, _ = checked_vae(file, kind, {})
    assert settings(model) == settings(want)


@pytest.mark.parametrize(
    ("model", "vae", "pipeline"),
    [
        ("Z-Image-Turbo", "flux", "ZImagePipeline"),
        ("FLUX.2-klein-4B", "flux2", "Flux2KleinPipeline"),
        ("Wan2.1-T2V-1.3B", "wan2.1", "WanPipeline"),
        pytest.param(
            "Qwen-Image", "qwen", "QwenImagePipeline", marks=pytest.mark.filterwarnings("ignore:.*is read as")
        ),
    ],
)
def test_published_widths_need_no_config(model, vae, pipeline, tmp_path):
    kind, config = PUBLISHED[model]
    depths = {key: 1 for key in config if key.endswith("layers")}
    with torch.device("meta"):
        want = getattr(diffusers, kind)(**config | depths)
    source = write_hollow(tmp_path / "model.gguf", shapes(original(want)))
    save_file(vaes.original(vaes.dense(vae)), tmp_path / "vae.safetensors")
    pipe = load_pipeline(source, vae=tmp_path / "vae.safetensors", text_encoder=None, device="meta")
    assert type(pipe).__name__ == pipeline
    assert all(settings(pipe.transformer)[key] == value for key, value in (config | depths).items())


@pytest.mark.parametrize(
    ("model", "file", "repository", "shift"),
    [
        ("Z-Image-Turbo", "z-image-turbo-Q4_K_M.gguf", "Tongyi-MAI/Z-Image-Turbo", 3),
        ("Z-Image-Turbo", "z-image-Q4_K_M.gguf", "Tongyi-MAI/Z-Image", 6),
        ("Z-Image-Turbo", "z_image_base_BF16.gguf", "Tongyi-MAI/Z-Image", 6),
        ("Z-Image-Turbo", "Tongyi-MAI_Z-Image-Q4_K_M.gguf", "Tongyi-MAI/Z-Image", 6),
        ("Z-Image-Turbo", "ZImageBase-Q8_0.gguf", "Tongyi-MAI/Z-Image", 6),
        ("Z-Image-Turbo", "baseball.gguf", "Tongyi-MAI/Z-Image-Turbo", 3),
        ("FLUX.2-klein-9B", "flux-2-klein-base-9b-Q8_0.gguf", "black-forest-labs/FLUX.2-klein-base-9B", 3),
        ("Wan2.1-T2V-14B", "model.gguf", "Wan-AI/Wan2.1-T2V-14B-Diffusers", 3),
        ("Wan2.1-I2V-14B", "wan2.1-i2v-14b-480p-Q4_0.gguf", "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", 3),
        ("Wan2.1-I2V-14B", "wan2.1-i2v-14b-720p-Q4_0.gguf", "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers", 5),
        ("Wan2.1-FLF2V-14B", "model.gguf", "Wan-AI/Wan2.1-FLF2V-14B-720P-Diffusers", 16),
        ("Wan2.2-I2V-A14B", "model.gguf", "Wan-AI/Wan2.2-I2V-A14B-Diffusers", 3),
    ],
)
def test_a_variant_gets_its_own_scheduler(model, file, repository, shift):
    kind, config = PUBLISHED[model]
    with torch.device("meta"):
        config = getattr(diffusers, kind)(**config | {key: 1 for key in config if key.endswith("layers")}).config
    recipe = RECIPES[kind](config, file, {})
    scheduler = recipe.settings["scheduler"].config
    assert (recipe.repository, scheduler.get("flow_shift") or scheduler.shift) == (repository, shift)
    assert recipe.settings.get("is_distilled", False) is False


@pytest.mark.parametrize(
    ("name", "without", "message"),
    [
        ("z-image", ["vae"], r"needs vae= \(Comfy-Org/\S+/ae.safetensors\)\. Or pass base='Tongyi-MAI/Z-Image-Turbo'"),
        ("klein", ["vae", "text_encoder"], r"needs vae= \(\S+\), text_encoder= \(.*Qwen3-4B-GGUF\)\. Or"),
        ("wan2.2", ["transformer_2"], r"needs transformer_2= \(the low-noise"),
        ("wan2.2-5b", ["vae"], r"wan2.2_vae.safetensors"),
    ],
)
def test_a_missing_part_is_named_with_where_to_get_it(loose, name, without, message):
    with pytest.raises(ValueError, match=message):
        loose(name).load(without=without)


def test_editing_needs_the_projector(loose, tmp_path):
    files, (text, projector) = loose("qwen-edit"), vision_models.files("qwen2vl")
    alone = rewrite(text, tmp_path / "alone.gguf")
    with pytest.raises(ValueError, match=r"needs processor= \(.*mmproj.*projector=\)\.$"):
        files.load(text_encoder=alone)
    pipe = files.load(text_encoder=alone, projector=projector)
    torch.testing.assert_close(files.draw(pipe), files.draw(files.twin), **EXACT)


@pytest.mark.parametrize("as_object", [False, True])
@pytest.mark.parametrize(
    ("name", "part", "other", "message"),
    [
        ("z-image", "text_encoder", "qwen", "is a qwen2 of width 64, and the pipeline needs a qwen3 of width 64. Use"),
        ("wan2.1", "text_encoder", "klein", "needs a umt5 of width 64. Use a GGUF file of UMT5-XXL"),
        ("z-image", "vae", "klein", r"Use Comfy-Org/\S+/ae.safetensors"),
        ("klein", "vae", "wan2.1", r"Use Comfy-Org/\S+/flux2-vae.safetensors"),
        ("wan2.2-5b", "vae", "wan2.1", r"has 16 latent channels, and the pipeline needs 48\. Use \S+/wan2.2_vae"),
        ("qwen", "vae", "wan2.2-5b", r"Use \S+/qwen_image_vae.safetensors"),
        ("z-image", "vae", "wan2.1", r"Use Comfy-Org/\S+/ae.safetensors"),
    ],
)
def test_another_models_part_is_refused(loose, name, part, other, message, as_object):
    given = getattr(loose(other).twin, part) if as_object else loose(other).keywords[part]
    with pytest.raises(ValueError, match=message):
        loose(name).load(**{part: given})


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"text_encodr": "x.gguf"}, TypeError, "takes no 'text_encodr'. Its own arguments are: scheduler, vae"),
        ({"text_encoder": (None, None)}, TypeError, "takes the encoder alone"),
        ({"pipeline": "FluxPipeline"}, ValueError, "is a ZImageTransformer2DModel, which FluxPipeline does not take"),
        ({"pipeline": "Nothing"}, ValueError, "'Nothing' is no DiffusionPipeline"),
        ({"transformer": None}, ValueError, "The source is the pipeline's transformer"),
        ({"vae": "absent.safetensors"}, FileNotFoundError, "absent.safetensors is no file"),
        ({"vae": "Wan2.1_VAE.pth"}, ValueError, "is pickled"),
        ({"scheduler": "euler"}, ValueError, "scheduler= takes an object, or a folder"),
        ({"base": "absent"}, FileNotFoundError, "base= takes a folder or repository with a model_index.json"),
        ({"variant": "fp16"}, ValueError, "variant= does not apply"),
        ({"device_map": "balanced"}, ValueError, "device_map= cannot spread"),
    ],
)
def test_a_bad_argument_is_refused(loose, keywords, kind, message):
    with pytest.raises(kind, match=message):
        loose("z-image").load(**keywords)


def test_wan_2_1_animates_with_an_image_encoder_from_a_folder(loose, tmp_path):
    files, images = loose("wan2.1"), {"in_channels": 36, "image_dim": 32, "added_kv_proj_dim": 64}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    parts = files.twin.components | {
        "transformer": (transformer := loose_files.dense_transformer(loose_files.WAN, **images)),
        "image_encoder": transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**sizes)).eval(),
        "image_processor": transformers.CLIPImageProcessorPil(),
    }
    (twin := diffusers.WanImageToVideoPipeline(**parts)).save_pretrained(base := tmp_path / "base")
    source, config = write_model(tmp_path / "model.gguf", original(transformer)), base
    with pytest.raises(ValueError, match=r"image_encoder= \(Wan-AI/Wan2.1-I2V-14B-480P-Diffusers\)"):
        files.load(source, config=config)
    pipe = files.load(source, config=config, image_encoder=base, image_processor=base / "image_processor")
    call = CASES["wan2.2-i2v"].call | {"max_sequence_length": 512}  # It tells text from image by that length.
    torch.testing.assert_close(loose_files.draw(pipe, call), loose_files.draw(twin, call), **EXACT)


def test_the_experts_cannot_be_swapped_and_one_can_work_alone(loose, tmp_path):
    files = loose("wan2.2")
    with pytest.raises(ValueError, match=r"low_noise\.gguf is the low-noise expert"):
        files.load(low := files.keywords["transformer_2"], transformer_2=files.source)
    alone = {"transformer": files.twin.transformer_2, "transformer_2": None}
    want = files.draw(diffusers.WanPipeline(**files.twin.components | alone))
    files.twin.save_pretrained(tmp_path)
    for base in None, tmp_path:
        torch.testing.assert_close(files.draw(files.load(low, transformer_2=None, base=base)), want, **EXACT)
    with pytest.raises(ValueError, match="is the high-noise expert"):
        files.load(transformer_2=files.source)


@pytest.mark.parametrize("name", FAMILIES)
def test_device_and_dtype_apply_to_all_of_it(loose, name):
    files = loose(name)
    for given in {}, {"vae": vaes.dense(files.case.vae)}:
        for model in models(files.load(device="meta", dtype=torch.bfloat16, **given)).values():
            assert model.dtype == torch.bfloat16
            assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {"meta"}
    got = files.draw(files.load(torch_dtype=torch.bfloat16))
    assert (got.float() - files.draw(files.twin)).abs().mean() < 0.02


def test_by_default_the_rest_follows_a_model_that_is_given(loose):
    pipe = loose("z-image").load(vae=vaes.dense("flux").to("meta", torch.bfloat16))
    assert {(model.device.type, model.dtype) for model in models(pipe).values()} == {("meta", torch.bfloat16)}


def test_a_model_that_is_given_is_never_rounded(loose):
    files = loose("wan2.1")
    first = files.load()
    want = files.draw(first)
    second = files.load(vae=first.vae, text_encoder=first.text_encoder, tokenizer=first.tokenizer, dtype="bfloat16")
    assert {model.dtype for model in models(second).values()} == {torch.bfloat16}
    assert second.text_encoder.shared.weight.data_ptr() == first.text_encoder.shared.weight.data_ptr()
    assert (files.draw(second).float() - want).abs().mean() < 0.02
    mixed = files.load(vae=first.vae, text_encoder=second.text_encoder, tokenizer=first.tokenizer)
    assert (mixed.vae, mixed.transformer.dtype) == (first.vae, torch.bfloat16)
    assert torch.equal(files.draw(first), want)


def test_an_offloaded_model_stays_as_it_is(loose):
    files = loose("wan2.1")
    first = files.load()
    accelerate.cpu_offload(first.text_encoder, torch.device("cpu"))
    for device in None, "cpu":
        pipe = files.load(text_encoder=first.text_encoder, tokenizer=first.tokenizer, device=device, subfolder=None)
        assert (pipe.text_encoder, pipe.transformer.device.type, pipe.vae.device.type) == (
            first.text_encoder,
            "cpu",
            "cpu",
        )
        for part in pipe.transformer, pipe.vae:
            accelerate.cpu_offload(part, torch.device("cpu"))
        torch.testing.assert_close(files.draw(pipe), files.draw(files.twin), **EXACT)


def test_a_saved_transformer_keeps_its_variant_and_drops_its_fused_copies(loose, tmp_path):
    files = loose("klein")
    pipe = files.load(shutil.copy(files.source, tmp_path / "flux-2-klein-base-4b-Q8_0.gguf"))
    pipe.transformer.fuse_qkv_projections()
    pipe.transformer.save_pretrained(tmp_path / "saved")
    again = files.load(tmp_path / "saved")
    assert not again.config.is_distilled
    torch.testing.assert_close(files.draw(again), files.draw(pipe), **EXACT)


def test_components_come_from_their_own_folders(loose, tmp_path):
    files = loose("wan2.1")
    files.twin.save_pretrained(tmp_path)
    for given in (lambda name: tmp_path / name), (lambda name: str(tmp_path)):
        pipe = files.load(**{name: given(name) for name in ("scheduler", "vae", "text_encoder", "tokenizer")})
        torch.testing.assert_close(files.draw(pipe), files.draw(files.twin), **EXACT)
    with pytest.raises(ValueError, match="is a umt5 of width 64, and the pipeline needs a qwen3"):
        loose("klein").load(text_encoder=tmp_path / "text_encoder", tokenizer=tmp_path / "tokenizer")


@pytest.mark.parametrize("name", sd_cpp.NAMES)
def test_what_stable_diffusion_cpp_converted(loose, name, tmp_path):
    files, parts = loose(name), sd_cpp.models(name, tmp_path)
    twin = type(files.twin).from_pipe(files.twin, **parts)
    words = {"tokenizer": twin.tokenizer} if "text_encoder" in parts else {}
    pipe = files.load(sd_cpp.DATA / f"{name}.gguf", without=parts, **words)
    assert any(weight.dtype == torch.uint8 for weight in pipe.transformer.parameters())
    want = files.draw(twin)
    assert want.std() > 0.05
    torch.testing.assert_close(files.draw(pipe), want, **EXACT)
