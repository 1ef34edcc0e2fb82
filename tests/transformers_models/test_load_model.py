"""`load_model` on tiny random files, against transformers' dense models on the same weights."""

import copy
import json
import pickle
import shutil
import sys

import numpy as np
import peft
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Q
from gguf import dequantize, quantize
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from mllama_gguf import GGUFError, MllamaModel, load_model, load_text_encoder
from mllama_gguf.loaders import StoredTensor
from support import llama, noise, relative_error, smolvlm
from support.files import arrays, rewrite

IDS = torch.tensor([llama.TOKENIZER.encode(llama.TEXT).ids])
GREEDY = {"do_sample": False, "max_new_tokens": 6, "eos_token_id": [0, 2], "pad_token_id": 2}
IMAGES = [[noise((70, 30))], [noise((20, 20), 1), noise((40, 90), 2)]]
PROMPTS = ["<image>they'd sold", "7 <image> and <image> apples"]
ONES = np.ones(32, np.float32)


def load(file, **options):
    return load_model(file, **{"device": "cpu", "kernels": "torch"} | options)


def make_llama(path, keys=None, tensors=None, **settings):
    return llama.make(path, {"llama.context_length": 2048} | (keys or {}), tensors, **settings)


def assert_same(got, want, **inputs):
    assert relative_error(got(**inputs).logits.detach(), want(**inputs).logits.detach()) < 2e-5


def batch(processor):
    return processor(images=IMAGES, text=PROMPTS, padding=True, return_tensors="pt")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "llama.gguf"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A SmolVLM's text file, the projector beside it, and the dense model."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("smolvlm")
    files = folder / "tiny-F16.gguf", folder / "mmproj-tiny-F16.gguf"
    return *files, smolvlm.make(*files)


def changed(pair, folder, text=(), projector=()):
    """A copy of the pair, each with its `(keys, tensors)` changed. Returns the text file."""
    rewrite(pair[1], folder / pair[1].name, *projector)
    return rewrite(pair[0], folder / pair[0].name, *text)


LINEAR = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0, "llama.rope.freq_base": 1000.0}
KINDS = {
    "plain": ({}, {}),
    "tied": ({}, {"tie_word_embeddings": True}),
    "tied float32": ({}, {"tie_word_embeddings": True, "dtype": torch.float32}),
    "wide heads": ({"llama.attention.key_length": 32}, {"head_dim": 32}),
    "linear rope": (LINEAR, {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0}}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_llama_has_the_names_logits_and_cache_of_transformers(path, kind):
    dense = make_llama(path, KINDS[kind][0], **KINDS[kind][1])
    model, _ = load(path)
    assert type(model) is transformers.LlamaForCausalLM
    assert dict(model.named_parameters()).keys() == dict(dense.named_parameters()).keys()  # Tied ones count once.
    assert_same(model, dense, input_ids=IDS)
    caches = [transformers.DynamicCache(), transformers.DynamicCache()]
    got, want = (each.generate(IDS, cache=cache, **GREEDY) for each, cache in zip((model, dense), caches, strict=True))
    assert torch.equal(got, want)
    assert relative_error(caches[0].layers[1].keys, caches[1].layers[1].keys) < 2e-5
    assert torch.equal(model.generate(IDS, cache_implementation="static", **GREEDY), want)


def test_llama_3s_rope_is_read_from_its_tensor(path, tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    dense = make_llama(path, rope_parameters=rope | {"original_max_position_embeddings": 32})
    divisors = 1e4 ** -(torch.arange(8) / 8) / dense.model.rotary_emb.inv_freq
    scaled = rewrite(path, tmp_path / "scaled.gguf", tensors={"rope_freqs.weight": divisors.numpy()})
    assert_same(load(scaled)[0], dense, input_ids=IDS)
    assert relative_error(load(path)[0](IDS).logits, dense(IDS).logits) > 0.01
    assert load(scaled, dtype=torch.bfloat16)[0].model.rotary_emb.inv_freq.dtype == torch.float32


def test_quantized_rows_stay_as_the_file_has_them(path, tmp_path):
    make_llama(path)
    packed = {name: quantize(data.astype("f4"), Q.Q8_0) for name, data in arrays(path).items() if data.ndim == 2}
    file = rewrite(path, tmp_path / "q8.gguf", tensors={name: (data, Q.Q8_0) for name, data in packed.items()})
    exact = rewrite(path, tmp_path / "f32.gguf", tensors={n: dequantize(data, Q.Q8_0) for n, data in packed.items()})
    model, dense = load(file, kernels="auto")[0], load(exact)[0]
    q = model.model.layers[0].self_attn.q_proj
    assert q.native
    assert np.array_equal(q.weight.numpy(), packed["blk.0.attn_q.weight"])
    assert relative_error(model(IDS).logits, dense(IDS).logits) < 0.03
    assert_same(load(file)[0], dense, input_ids=IDS)


def test_the_tokenizer_and_the_pipeline_for_text(path):
    dense = make_llama(path, {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.padding_token_id": 0})
    model, tokenizer = load(path)
    chat = [{"role": "user", "content": "7"}]
    want = llama.TOKENIZER.encode("<|im_start|>user\n7<|im_end|>\n<|im_start|>assistant\n").ids
    assert tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True).input_ids == want
    assert tokenizer(["<|im_end|>", ""], padding=True).input_ids == [[1, 2], [0, 1]]
    settings = model.generation_config
    assert (settings.bos_token_id, settings.eos_token_id, settings.pad_token_id) == (1, [2, 0], 0)
    assert not settings.do_sample
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    (answer,) = pipe(chat, return_tensors=True, do_sample=False, max_new_tokens=6)
    assert answer["generated_token_ids"] == dense.generate(torch.tensor([want]), **GREEDY)[0].tolist()


def test_the_files_settings_for_sampling(path):
    make_llama(path, {"general.sampling.temp": 0.5, "general.sampling.top_p": 0.75, "general.sampling.top_k": -1})
    settings = load(path)[0].generation_config
    assert (settings.do_sample, settings.temperature, settings.top_p, settings.top_k) == (True, 0.5, 0.75, 0)


@pytest.mark.parametrize("tied", [False, True])
def test_smolvlm_equals_transformers_on_a_batch_with_several_images(tmp_path, tied):
    dense = smolvlm.make(tmp_path / "a.gguf", tmp_path / "mmproj-a.gguf", tied=tied)
    model, processor = load(tmp_path / "a.gguf")
    assert (type(model), type(processor)) == (type(dense), transformers.Idefics3Processor)
    assert dict(model.named_parameters()).keys() == dict(dense.named_parameters()).keys()
    assert {each.dtype for each in model.parameters() if each.ndim == 2} == {torch.uint8}
    inputs = batch(processor)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    theirs = Idefics3ImageProcessorPil(image_mean=smolvlm.MEAN, image_std=smolvlm.STD, **sizes)
    assert torch.equal(inputs.pixel_values, theirs(IMAGES, return_tensors="pt").pixel_values)
    assert_same(model, dense, **inputs)
    assert torch.equal(model.generate(**inputs, **GREEDY), dense.generate(**inputs, **GREEDY))


def test_a_chat_and_the_pipeline_for_images(pair):
    model, processor = load(pair[0])
    chat = [{"role": "user", "content": [{"type": "image", "image": IMAGES[0][0]}, {"type": "text", "text": "7"}]}]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    by_hand = processor(images=IMAGES[0], text="user:<image>7<end_of_utterance>assistant:", return_tensors="pt")
    assert torch.equal(inputs.input_ids, by_hand.input_ids)
    pipe = transformers.pipeline("image-text-to-text", model=model, processor=processor, device="cpu")
    (answer,) = pipe(text=chat, return_tensors=True, generate_kwargs=dict(GREEDY))
    assert answer["generated_token_ids"].tolist() == pair[2].generate(**inputs, **GREEDY)[0].tolist()


def test_an_older_projector(pair, tmp_path):
    other = {"up": "down", "down": "up"}
    swapped = {
        name.replace(old, new): data
        for name, data in arrays(pair[1]).items()
        for old, new in other.items()
        if f"ffn_{old}" in name
    }
    model, processor = load(changed(pair, tmp_path, projector=({"clip.vision.preproc_image_size": None}, swapped)))
    assert processor.image_processor.size["longest_edge"] == 128
    assert_same(model, pair[2], **batch(processor))


def test_dtypes_and_copies(pair):
    model, processor = load(pair[0])
    inputs = batch(processor)
    want = model(**inputs).logits
    assert (model.dtype, model.device.type, model.training) == (torch.float32, "cpu", False)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(other(**inputs).logits, want)
    for other in load(pair[0], dtype=torch.bfloat16)[0], model.to(torch.bfloat16):
        assert other.dtype == (got := other(**inputs).logits).dtype == torch.bfloat16
        assert relative_error(got, want) < 0.05


@pytest.mark.parametrize("stored", [torch.float16, torch.float32])
def test_an_adapter_of_the_dense_model_gives_its_logits_and_gradients(path, tmp_path, stored):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "k_proj", "down_proj"], init_lora_weights=False)
    dense = peft.get_peft_model(make_llama(path, dtype=stored), config)
    dense.save_pretrained(tmp_path / "lora")
    model = peft.PeftModel.from_pretrained(load(path)[0], tmp_path / "lora", is_trainable=True)
    assert_same(model, dense, input_ids=IDS)
    gradients = []
    for each in model, dense:
        each(IDS, labels=IDS).loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in each.parameters() if weight.requires_grad]))
    assert relative_error(*gradients) < 2e-5
    if stored == torch.float32:
        assert_same(model.merge_and_unload(), dense, input_ids=IDS)
    else:
        with pytest.raises(RuntimeError, match="size"):
            model.merge_and_unload()


@pytest.mark.parametrize("stored", [torch.float16, torch.float32])
def test_a_saved_llama_keeps_its_rows_and_its_rope(path, tmp_path, stored):
    make_llama(path, tensors={"rope_freqs.weight": np.linspace(1, 3, 8, dtype="f4")}, dtype=stored)
    (model := load(path)[0]).save_pretrained(tmp_path / "saved")
    assert torch.equal(load(tmp_path / "saved")[0](IDS).logits, model(IDS).logits)


def test_an_added_adapter_is_saved_alone_and_a_part_not_at_all(pair, tmp_path):
    model, _ = load(pair[0])
    for part in model.model, model.model.text_model, copy.deepcopy(model).model.vision_model:
        with pytest.raises(ValueError, match="can only be saved whole"):
            part.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has an adapter"):
        peft.get_peft_model(load(pair[0])[0], peft.LoraConfig(target_modules=["q_proj"])).model.save_pretrained(
            tmp_path
        )
    assert not list(tmp_path.iterdir())
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    assert [file.name for file in tmp_path.glob("*.safetensors")] == ["adapter_model.safetensors"]


@pytest.mark.parametrize("family", ["qwen3", "qwen2vl", "gemma2", "gemma3"])
def test_a_text_encoders_file_is_a_causal_model(made, family):
    file, dense = made(family)
    model, tokenizer = load(file)
    assert type(model).__name__ == f"{family.removesuffix('vl').capitalize()}ForCausalLM"
    ids = tokenizer("a cat on the mat", return_tensors="pt").input_ids
    assert_same(model, dense, input_ids=ids)
    assert torch.equal(model.generate(ids, **GREEDY), dense.generate(ids, **GREEDY))


def test_a_mistral_is_one_too_and_a_t5_is_not(made, path):
    dense = make_llama(path, {"llama.attention.key_length": 32}, architecture="mistral3", head_dim=32)
    model = load(path)[0]
    assert type(model) is transformers.MistralForCausalLM
    assert_same(model, dense, input_ids=IDS)
    with pytest.raises(GGUFError, match="Load it with load_text_encoder"):
        load(made("t5")[0])


@pytest.mark.skipif(sys.platform == "win32", reason="A mapped file cannot be written there.")
def test_a_file_that_was_written_over_is_noticed(path):
    make_llama(path)
    model = load(path)[0]
    with path.open("ab") as file:
        file.write(b"0")
    with pytest.raises(GGUFError, match="has changed since it was loaded"):
        model.generate(IDS, **GREEDY)


def test_what_the_other_loaders_saved(path, tmp_path):
    dense = make_llama(path)
    MllamaModel.from_single_file(path, device="cpu").save_pretrained(tmp_path / "model")
    assert_same(load(tmp_path / "model")[0], dense, input_ids=IDS)
    load_text_encoder(path, device="cpu")[0].save_pretrained(tmp_path / "encoder")
    with pytest.raises(GGUFError, match="saved text encoder"):
        load(tmp_path / "encoder")


def test_the_tower_and_the_decoder_trace_whole(pair, dynamo):
    model, processor = load(pair[0], kernels="auto")
    inputs = batch(processor)
    for part in model.model.vision_model, model.model.text_model:
        part.compile(fullgraph=True, backend="eager")
    assert_same(model, pair[2], **inputs)
    assert dynamo() == 2


def test_a_text_file_without_its_projector_is_a_llama(pair, tmp_path, recwarn):
    alone = shutil.copy(pair[0], tmp_path)
    assert type(load(alone, projector=pair[1])[0]) is type(pair[2])
    assert_same(load(pair[0], projector=False)[0], pair[2], input_ids=IDS)
    assert not recwarn
    model, tokenizer = load(alone)
    assert type(model) is transformers.LlamaForCausalLM
    with pytest.raises(ValueError, match="images need its projector"):
        batch(tokenizer)


def test_a_llama_of_the_same_width_does_not_take_the_projector(pair, path):
    make_llama(path)
    beside = shutil.copy(pair[1], path.parent)
    assert type(load(path)[0]) is transformers.LlamaForCausalLM
    with pytest.raises(GGUFError, match=r"another model: llama\.gguf has no token <image>"):
        load(path, projector=beside)


def test_a_stock_projector_of_an_unknown_type_is_named(pair, path):
    make_llama(path)
    rewrite(pair[1], path.with_name("mmproj-model-f16.gguf"), {"clip.projector_type": "mlp"})
    model, tokenizer = load(path)
    assert type(model) is transformers.LlamaForCausalLM
    with pytest.raises(ValueError, match=r"Passed over mmproj-model-f16\.gguf .* type is 'mlp'"):
        batch(tokenizer)


def test_config_in_the_other_shapes_that_transformers_reads(pair, tmp_path):
    file = changed(pair, tmp_path, [{"tokenizer.chat_template": None}], [{"clip.vision.preproc_image_size": None}])
    original = {
        "config": {"text_config": None},
        "preprocessor_config": {"size": 96},
        "tokenizer_config": {"chat_template": [{"name": "default", "template": "{{ messages[0].role }}!"}]},
    }
    for name, content in original.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    _, processor = load(file, config=tmp_path)
    assert processor.image_processor.size["longest_edge"] == 96
    assert processor.apply_chat_template([{"role": "user", "content": [{"type": "text", "text": "7"}]}]) == "user!"


def test_config_supplies_only_what_the_files_do_not_record(pair, tmp_path):
    file = changed(pair, tmp_path, [{"tokenizer.chat_template": None}], [{"clip.vision.preproc_image_size": None}])
    original = {
        "config": {"text_config": {"hidden_size": 96, "rms_norm_eps": 0.5}, "vision_config": {"hidden_act": "relu"}},
        "generation_config": {"eos_token_id": 7, "num_beams": 2},
        "preprocessor_config": {"size": {"longest_edge": 96}, "image_mean": [0, 0, 0], "resample": 2},
        "chat_template": {"chat_template": smolvlm.TEMPLATE},
    }
    for name, content in original.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    model, processor = load(file, config=tmp_path)
    images, settings = processor.image_processor, model.generation_config
    assert (images.size["longest_edge"], images.resample, list(images.image_mean)) == (96, 2, smolvlm.MEAN)
    assert (settings.eos_token_id, settings.num_beams, settings.bos_token_id) == (7, 2, 1)
    assert (processor.chat_template, model.config.vision_config.hidden_act) == (smolvlm.TEMPLATE, "relu")
    assert model.config.text_config.rms_norm_eps == pytest.approx(1e-6)

    (tmp_path / "config.json").write_text('{"hidden_size": 64}')
    with pytest.raises(GGUFError, match="another model's: its hidden_size is 64, not 96"):
        load(file, config=tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"with a config\.json"):
        load(file, config=tmp_path)


@pytest.mark.parametrize(
    ("which", "keys", "tensors", "cause"),
    [
        (
            "text",
            {"general.architecture": "bert"},
            {},
            "the architecture is 'bert', and load_model needs one of 'llama'",
        ),
        ("text", {}, {"blk.1.ffn_gate.weight": None}, "blk.1.ffn_gate.weight is missing"),
        ("text", {}, {"token_embd.weight": None}, "token_embd.weight is missing"),
        ("text", {}, {"blk.2.attn_norm.weight": ONES}, "blk.2.attn_norm.weight has no place"),
        ("text", {}, {"v.pre_ln.weight": ONES}, "v.pre_ln.weight has no place"),
        ("text", {}, {"output_norm.weight": ONES}, r"output_norm.weight has the shape \(32,\)"),
        ("text", {}, {"rope_freqs.weight": ONES}, r"rope_freqs.weight has the shape \(32,\)"),
        ("text", {"llama.rope.dimension_count": 8}, {}, "dimension_count is 8"),
        ("text", {"llama.rope.scaling.type": "yarn"}, {}, "'yarn' is not supported"),
        ("text", {"llama.expert_count": 8}, {}, "mixture of experts"),
        ("text", {"tokenizer.ggml.model": "llama"}, {}, "SentencePiece"),
        ("projector", {"clip.projector_type": "gemma3"}, {}, "type is 'gemma3', and tiny-F16.gguf takes 'idefics3'"),
        ("projector", {}, {"mm.model.fc.weight": np.ones((64, 128), "f4")}, "another model: it gives a width of 64"),
        ("projector", {}, {"mm.model.fc.weight": None}, "mm.model.fc.weight is missing"),
        ("projector", {}, {"v.blk.1.ln2.bias": None}, "v.blk.1.ln2.bias is missing"),
        ("projector", {}, {"v.pre_ln.weight": ONES}, "v.pre_ln.weight has no place"),
        ("projector", {"clip.vision.image_size": 48}, {}, r"v.position_embd.weight has the shape \(16, 32\)"),
        ("projector", {"clip.vision.attention.head_count": 3}, {}, "3 heads do not fit"),
        ("projector", {"clip.vision.projector.scale_factor": 3}, {}, "squares of 3"),
        ("projector", {"clip.vision.image_std": [1.0, 0.0, 1.0]}, {}, "cannot be normalized"),
        ("projector", {"clip.vision.patch_size": None}, {}, "patch_size is missing"),
    ],
)
def test_a_bad_file_is_named_before_any_weight_is_read(pair, tmp_path, monkeypatch, which, keys, tensors, cause):
    file = changed(pair, tmp_path, **{which: (keys, tensors)})
    for name in "packed", "floats":
        monkeypatch.delattr(StoredTensor, name)
    with pytest.raises(GGUFError, match=cause) as raised:
        load(file)
    assert str(raised.value).startswith(str(tmp_path / pair[which == "projector"].name))


def test_bad_arguments(pair, halves):
    with pytest.raises(GGUFError, match="this projector is for 'mllama'"):
        load(pair[0], projector=halves[1])
    with pytest.raises(GGUFError, match="this is a projector"):
        load(pair[1])
    with pytest.raises(ValueError, match="layout= does not apply"):
        load(pair[0], layout="two-files")
    with pytest.raises(ValueError, match=r"device_map names 'blk'"):
        load_model(pair[0], device_map={"": "cpu", "blk": "disk"})
    with pytest.raises(ValueError, match=r"gives no device to 'lm_head'"):
        load_model(pair[0], device_map={"model": "cpu"})
    with pytest.raises(TypeError, match="max_length"):
        load_model(pair[0], max_length=5)


def test_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"load_model needs transformers: pip install 'mllama-gguf\[transformers\]'"):
        load_model("demo")
