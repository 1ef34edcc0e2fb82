"""Qwen2.5-VL, Qwen3-VL and Gemma 3, as llama.cpp's converter wrote them, against transformers' dense models."""

import copy
import functools
import json
import pickle
import shutil

import diffusers
import numpy as np
import peft
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Q
from gguf import quantize

from mllama_gguf import GGUFError, MllamaPipeline, load_model, load_text_encoder
from mllama_gguf.loaders import FileOptions, StoredTensor, open_model
from support import relative_error
from support.files import arrays, contents, rewrite
from support.vision_models import CHAT, FAMILIES, IMAGES, chat, files, oracle

EXACT = {"device": "cpu", "kernels": "torch"}
GREEDY = {"do_sample": False, "max_new_tokens": 5}
QWENS = FAMILIES[:2]
dense = functools.cache(oracle)
each_family = pytest.mark.parametrize("family", FAMILIES)


def load(file, **options):
    return load_model(file, **EXACT | options)


def batch(processor):
    """Two images of different sizes in one row, and one in the other."""
    padding = {"padding": True, "padding_side": "left"}
    return processor.apply_chat_template([chat(*IMAGES), chat(IMAGES[1], text="7")], processor_kwargs=padding, **CHAT)


@torch.no_grad()
def logits(model, inputs):
    return model(**inputs).logits[inputs["attention_mask"].bool()]


def assert_same(model, want, inputs):
    assert relative_error(logits(model, inputs), logits(want, inputs)) < 2e-5


def changed(family, folder, text=(), projector=()):
    """A copy of the pair, each with its `(keys, tensors)` changed. Returns the text file."""
    first, second = files(family)
    rewrite(second, folder / second.name, *projector)
    return rewrite(first, folder / first.name, *text)


@each_family
def test_it_is_transformers_model_with_its_logits_and_answers(family):
    model, processor = load(files(family)[0])
    inputs, want = batch(processor), dense(family)
    assert type(model) is type(want)
    assert type(processor).__name__ == type(want).__name__.replace("ForConditionalGeneration", "Processor")
    assert dict(model.named_parameters()).keys() == dict(want.named_parameters()).keys()
    assert {layer.weight.dtype for layer in model.modules() if isinstance(layer, torch.nn.Linear)} == {torch.uint8}
    assert_same(model, want, inputs)
    native, rounded = (load(files(family)[0], kernels="auto", precision=each)[0] for each in ("full", "auto"))
    assert relative_error(logits(native, inputs), logits(want, inputs)) < 1e-4
    assert relative_error(logits(rounded, inputs), logits(want, inputs)) < 1e-2

    answer = want.generate(**inputs, **GREEDY, eos_token_id=None)
    for cache in "dynamic", "static":
        assert torch.equal(model.generate(**inputs, **GREEDY, eos_token_id=None, cache_implementation=cache), answer)
    stop = "<end_of_turn>" if family == "gemma3" else "<|im_end|>"
    assert processor.tokenizer.convert_tokens_to_ids(stop) in model.generation_config.eos_token_id


@each_family
def test_the_pipeline_for_images(family):
    model, processor = load(files(family)[0])
    pipe = transformers.pipeline("image-text-to-text", model=model, processor=processor, device="cpu")
    (answer,) = pipe(text=chat(IMAGES[1]), return_tensors=True, generate_kwargs=GREEDY | {"eos_token_id": None})
    want = dense(family).generate(**processor.apply_chat_template(chat(IMAGES[1]), **CHAT), **GREEDY, eos_token_id=None)
    assert answer["generated_token_ids"].tolist() == want[0].tolist()


@pytest.mark.parametrize("family", ["qwen2vl", "gemma3"])
def test_an_older_projector_with_swapped_names(family, tmp_path):
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    stored = arrays(files(family)[1])
    swapped = {name.replace(old, other[old]): data for name, data in stored.items() for old in other if old in name}
    keys = {"clip.vision.feed_forward_length": 0} if family == "qwen2vl" else {}
    model, processor = load(changed(family, tmp_path, projector=(keys, swapped)))
    assert_same(model, dense(family), batch(processor))
    with pytest.raises(GGUFError, match=r"v\.blk\.1\.ffn_up\.bias is missing"):
        load(changed(family, tmp_path, projector=(keys, swapped | {"v.blk.1.ffn_up.bias": None})))


def test_an_older_gemma_that_ends_before_its_image_token(tmp_path):
    keys, tensors = contents(files("gemma3")[0])
    assert keys["tokenizer.ggml.tokens"][-1] == "<image_soft_token>"
    shorter = {key: keys[key][:-1] for key in (f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type"))}
    model, processor = load(
        changed("gemma3", tmp_path, (shorter, {"token_embd.weight": tensors["token_embd.weight"][0][:-1]}))
    )
    inputs = batch(processor)
    assert torch.equal(inputs.input_ids, batch(load(files("gemma3")[0])[1]).input_ids)
    assert relative_error(logits(model, inputs), logits(dense("gemma3"), inputs)[:, :-1]) < 2e-5
    assert model(**inputs, labels=inputs.input_ids).loss.isfinite()


@pytest.mark.parametrize("parts", ["qkv", "v"])
def test_a_qwen_whose_q_k_and_v_are_quantized(parts, tmp_path):
    stored = arrays(files("qwen2vl")[1])
    names = [f"v.blk.0.attn_{part}.weight" for part in parts]
    packed = {name: (quantize(stored[name].astype("f4"), Q.Q8_0), Q.Q8_0) for name in names}
    model, processor = load(changed("qwen2vl", tmp_path, projector=({}, packed)))
    assert model.model.visual.blocks[0].attn.qkv.weight.dtype == (torch.uint8 if parts == "qkv" else torch.float32)
    assert 0 < relative_error(logits(model, batch(processor)), logits(dense("qwen2vl"), batch(processor))) < 0.01


@each_family
def test_copies_dtypes_and_device_maps(family):
    model, processor = load(files(family)[0])
    inputs = batch(processor)
    want = logits(model, inputs)
    for other, own in copy.deepcopy((model, processor)), pickle.loads(pickle.dumps((model, processor))):
        assert torch.equal(logits(other, batch(own)), want)
    for options in {"device_map": "auto"}, {"device_map": "disk"}, {"max_memory": {"cpu": "300KB"}}:
        spread = load(files(family)[0], device=None, **options)[0]
        assert any(weight.is_meta for weight in spread.parameters()) == (options != {"device_map": "auto"})
        assert torch.equal(logits(spread, copy.copy(inputs).to(spread.device)), want)
        assert torch.equal(spread.generate(**inputs, **GREEDY), model.generate(**inputs, **GREEDY))
    for other in load(files(family)[0], dtype=torch.bfloat16)[0], model.to(torch.bfloat16):
        assert other.dtype == torch.bfloat16
        assert relative_error(logits(other, inputs), want) < 0.1


@each_family
def test_saving_keeps_it_packed_with_its_settings(family, tmp_path):
    model, processor = load(files(family)[0])
    model.get_decoder().norm.weight.data += 0.25
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path)
    (file,) = tmp_path.iterdir()
    assert file.stat().st_size < 1.5 * sum(each.stat().st_size for each in files(family))
    again, its = load(tmp_path)
    assert (type(again), again.generation_config.max_new_tokens) == (type(model), 3)
    assert torch.equal(logits(again, batch(its)), logits(model, batch(processor)))

    processor.chat_template = "{{ messages[0].role }}!"
    processor.save_pretrained(tmp_path)
    again.save_pretrained(tmp_path)
    again, its = load(tmp_path)
    assert its.apply_chat_template(chat(), tokenize=False) == "user!"
    ids = torch.tensor([[5, 6, 7]])
    assert relative_error(load(file, projector=False)[0](ids).logits, model(ids).logits) < 2e-5
    for other in load_text_encoder, MllamaPipeline.from_single_file:
        with pytest.raises(GGUFError, match="Only load_model takes it"):
            other(file)
    with pytest.raises(GGUFError, match="saved in format 2"):
        load(rewrite(file, tmp_path / "later.gguf", {"mllama-gguf.model_version": 2}))


@each_family
def test_an_adapter_on_every_layer_has_the_dense_models_gradients(family, tmp_path):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    (want := peft.get_peft_model(oracle(family), config)).save_pretrained(tmp_path)
    model, processor = load(files(family)[0])
    model, inputs = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True), batch(processor)
    model.activation_checkpointing_enable()
    gradients, labels = [], inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
    for each in model.train(), want:
        each(**inputs, labels=labels, use_cache=False).loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in each.parameters() if weight.requires_grad]))
    assert relative_error(*gradients) < 1e-4


@each_family
def test_only_the_dequantized_model_resizes_its_embedding(family):
    model, processor = load(files(family)[0])
    rows = model.resize_token_embeddings().num_embeddings
    with pytest.raises(ValueError, match="packed"):
        model.resize_token_embeddings(rows + 1)
    assert_same(model.dequantize(), dense(family), inputs := batch(processor))
    model.resize_token_embeddings(rows + 1, mean_resizing=False)
    assert relative_error(logits(model, inputs)[:, :rows], logits(dense(family), inputs)) < 2e-5


@each_family
@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}"])
def test_a_template_that_places_no_image_gives_way_to_the_familys(family, template, tmp_path):
    model, processor = load(changed(family, tmp_path, [{"tokenizer.chat_template": template}]))
    inputs, want = batch(processor), batch(load(files(family)[0])[1])
    assert (inputs.input_ids == model.config.image_token_id).sum() == (
        want.input_ids == model.config.image_token_id
    ).sum()
    assert_same(model, dense(family), inputs)


def test_gemmas_markers_are_special_whatever_the_file_calls_them(tmp_path):
    keys = open_model(files("gemma3")[0], FileOptions()).metadata
    tokens, types = keys.get_list("tokenizer.ggml.tokens", str), keys.get_list("tokenizer.ggml.token_type", int)
    plain = [1 if "_of_" in token else kind for token, kind in zip(tokens, types, strict=True)]
    model, processor = load(changed("gemma3", tmp_path, [{"tokenizer.ggml.token_type": plain}]))
    assert torch.equal(batch(processor).input_ids, batch(load(files("gemma3")[0])[1]).input_ids)
    assert {tokens.index("<eos>"), tokens.index("<end_of_turn>")} <= set(model.generation_config.eos_token_id)


@pytest.mark.parametrize("fault", ["cut short", "a missing tensor"])
def test_a_bad_projector_that_nobody_named_leaves_the_encoder_its_text(tmp_path, fault):
    family = QWENS[0]
    file = changed(family, tmp_path, projector=[{}, {"v.blk.0.ln1.weight": None}])
    projector = tmp_path / files(family)[1].name
    if fault == "cut short":
        projector.write_bytes(projector.read_bytes()[:200])
    encoder, tokenizer = load_text_encoder(file, **EXACT)
    text = tokenizer("7 apples", return_tensors="pt")
    assert relative_error(encoder(**text)[0], dense(family).model(**text)[0]) < 2e-5
    with pytest.raises(ValueError, match=projector.name):
        encoder(**batch(load(files(family)[0])[1]))
    with pytest.raises(GGUFError, match=projector.name):
        load_text_encoder(file, projector=projector)


@each_family
def test_without_its_projector_it_is_a_text_model_that_refuses_images(family, tmp_path, recwarn):
    model, tokenizer = load(shutil.copy(files(family)[0], tmp_path))
    assert type(model).__name__.endswith("ForCausalLM")
    assert_same(model, dense(family), tokenizer.apply_chat_template(chat(), **CHAT))
    assert not recwarn
    inputs = batch(load(files(family)[0])[1])
    for call in (
        lambda: tokenizer.apply_chat_template(chat(IMAGES[0]), **CHAT),
        lambda: tokenizer(text="7", images=IMAGES[0]),
        lambda: tokenizer([IMAGES[0]], ["7"]),
        lambda: model(**inputs),
        lambda: model.generate(**inputs),
    ):
        with pytest.raises(ValueError, match=r"images need its projector.*mmproj-F16\.gguf"):
            call()
    with pytest.raises(AttributeError, match="images need its projector"):
        _ = tokenizer.image_processor
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "tokenizer")("7 é") == tokenizer("7 é")


@pytest.mark.parametrize("family", QWENS)
def test_config_gives_qwens_limits_on_an_image(family, tmp_path):
    (tmp_path / "config.json").write_text('{"vision_config": {}}')
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 1024, "max_pixels": 4096}))
    size = load(files(family)[0], config=tmp_path)[1].image_processor.size
    assert (size["shortest_edge"], size["longest_edge"]) == (1024, 4096)


@pytest.mark.skipif(transformers.utils.is_torchvision_available(), reason="Then it takes videos.")
@pytest.mark.parametrize("family", QWENS)
def test_videos_need_torchvision(family):
    with pytest.raises(ImportError, match="need torchvision"):
        load(files(family)[0])[1](text="<|video_pad|>", videos=[np.zeros((2, 32, 32, 3), np.uint8)])


@pytest.mark.parametrize("family", QWENS)
def test_the_encoder_takes_images_and_is_saved_with_its_tower(family, tmp_path):
    encoder, _ = load_text_encoder(files(family)[0], **EXACT)
    inputs = batch(load(files(family)[0])[1])

    def states(model, **inputs):
        hidden = torch.stack(model(**inputs, output_hidden_states=True).hidden_states)
        return hidden[:, inputs["attention_mask"].bool()]

    want, text = (
        states(dense(family), **inputs),
        {name: inputs[name][:, -3:] for name in ("input_ids", "attention_mask")},
    )
    assert relative_error(states(encoder, **inputs), want) < 2e-5
    encoder.save_pretrained(tmp_path)
    assert torch.equal(states(type(encoder).from_pretrained(tmp_path, **EXACT), **inputs), states(encoder, **inputs))
    for source in files(family)[0], tmp_path:
        blind, _ = load_text_encoder(source, projector=False, **EXACT)
        assert relative_error(states(blind, **text), states(dense(family), **text)) < 2e-5
        with pytest.raises(ValueError, match="without its projector"):
            blind(**inputs)


def test_qwen_image_2_1_reads_qwen3_vl():
    encoder, processor = load_text_encoder(files("qwen3vl")[0], **EXACT)[0], load(files("qwen3vl")[0])[1]
    parts = dict.fromkeys(["scheduler", "vae", "transformer"]) | {"processor": processor}
    got, want = (
        diffusers.QwenImage21Pipeline(text_encoder=each, **parts)._get_qwen_prompt_embeds("7", [IMAGES[1]], "cpu")[0]
        for each in (encoder, dense("qwen3vl"))
    )
    assert relative_error(got, want) < 2e-5


@each_family
def test_the_decoder_traces_whole(family, dynamo):
    model, processor = load(files(family)[0], kernels="auto")
    want = logits(model, batch(processor))
    for part in [model.get_decoder(), *[getattr(model.model, "vision_tower", None)] * (family == "gemma3")]:
        part.compile(fullgraph=True, backend="eager")
    assert relative_error(logits(model, batch(processor)), want) < 1e-4
    assert dynamo() == 1 + (family == "gemma3")


def test_qwen_image_edit_needs_no_dense_encoder(tmp_path):
    sizes = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (8, 4, 4)}
    parts = {
        "transformer": diffusers.QwenImageTransformer2DModel(
            in_channels=16, out_channels=4, joint_attention_dim=64, **sizes
        ),
        "vae": diffusers.AutoencoderKLQwenImage(
            base_dim=4, z_dim=4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "processor": load(files("qwen2vl")[0])[1],
    }
    encoder, tokenizer = load_text_encoder(files("qwen2vl")[0], **EXACT)

    def edit(pipe, image=IMAGES[0]):
        options = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}
        with pytest.MonkeyPatch.context() as patch:  # It would enlarge the image to a million pixels.
            patch.setattr(f"{type(pipe).__module__}.calculate_dimensions", lambda *_: (64, 64, None))
            return pipe(image, "they'd sold", generator=torch.Generator().manual_seed(0), **options).images

    pipe, theirs = (
        diffusers.QwenImageEditPipeline(text_encoder=each, tokenizer=tokenizer, **parts)
        for each in (encoder, dense("qwen2vl"))
    )
    torch.testing.assert_close(edit(pipe), edit(theirs), rtol=0, atol=1e-4)
    embeddings = (pipe.encode_prompt("7", image)[0] for image in (IMAGES[0], IMAGES[0].rotate(180)))
    assert relative_error(*embeddings) > 0.01
    pipe.save_pretrained(tmp_path)
    torch.testing.assert_close(
        edit(type(pipe).from_pretrained(tmp_path, trust_remote_code=True)), edit(pipe), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "which", "keys", "tensors", "cause"),
    [
        ("qwen2vl", "projector", {"clip.projector_type": "qwen2vl_merger"}, {}, "type is 'qwen2vl_merger'"),
        ("qwen2vl", "projector", {}, {"v.blk.1.attn_k.weight": None}, "v.blk.1.attn_k.weight is missing"),
        ("qwen2vl", "projector", {}, {"v.blk.1.attn_v.bias": np.ones(8, "f4")}, r"attn_v.bias has the shape \(8,\)"),
        ("qwen2vl", "projector", {}, {"v.patch_embd.weight.1": None}, "v.patch_embd.weight.1 is missing"),
        (
            "qwen2vl",
            "projector",
            {},
            {"mm.2.weight": np.ones((32, 128), "f4")},
            "another model: it gives a width of 32",
        ),
        ("qwen2vl", "projector", {"clip.vision.n_wa_pattern": None}, {}, "n_wa_pattern is missing"),
        ("qwen2vl", "text", {"qwen2vl.rope.dimension_sections": [8]}, {}, "rope sections"),
        ("qwen3vl", "projector", {}, {"v.deepstack.2.fc1.bias": None}, "v.deepstack.2.fc1.bias is missing"),
        ("qwen3vl", "projector", {"clip.vision.is_deepstack_layers": [True] * 4}, {}, "4 deepstack layers, not 2"),
        ("qwen3vl", "projector", {"clip.vision.attention.head_count": 16}, {}, "cannot be rotated"),
        ("qwen3vl", "text", {"qwen3vl.expert_count": 8}, {}, "mixture of experts"),
        ("gemma3", "projector", {}, {"mm.input_projection.weight": np.ones((32, 8), "f4")}, "a width of 8"),
        ("gemma3", "projector", {"clip.vision.projector.scale_factor": 3}, {}, "squares of 3"),
        ("gemma3", "text", {"gemma3.vision.block_count": 1}, {"v.x": np.ones(8, "f4")}, "as Ollama writes it"),
    ],
)
def test_a_bad_file_is_named_before_any_weight_is_read(tmp_path, monkeypatch, family, which, keys, tensors, cause):
    file = changed(family, tmp_path, **{which: (keys, tensors)})
    for name in "packed", "floats":
        monkeypatch.delattr(StoredTensor, name)
    with pytest.raises(GGUFError, match=cause) as raised:
        load(file)
    assert str(raised.value).startswith(str(tmp_path / files(family)[which == "projector"].name))


def test_another_familys_projector():
    with pytest.raises(GGUFError, match=r"type is 'gemma3', and qwen3vl-F16\.gguf takes 'qwen3vl_merger'"):
        load(files("qwen3vl")[0], projector=files("gemma3")[1])
