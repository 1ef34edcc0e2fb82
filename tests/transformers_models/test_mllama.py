"""MLlama through `load_model`, against transformers' dense model as corrected to Meta's, and against the pipeline."""

import copy
import pickle

import numpy as np
import peft
import pytest
import torch
import transformers

from mllama_gguf import GGUFError, convert_checkpoint, load_model
from mllama_gguf.loaders.memory_map import mapped_files
from support import adapters, logits, noise_for, relative_error, tiny, training
from support.files import arrays, rewrite

EXACT = {"device": "cpu", "kernels": "torch"}
# Text before the first image, two images in one row, and rows of different lengths.
TEXTS = ["<|begin_of_text|>Look: <|image|>Hi<|image|> and", "<|begin_of_text|><|image|>A"]
IMAGES = [[noise_for(1, 2), noise_for(2, 2, 1)], [noise_for(1, 1)]]
GREEDY = {"do_sample": False, "max_new_tokens": 5, "eos_token_id": None}
NO_KEY = {"tokenizer.ggml.eos_token_ids": None}


def ours(file=tiny.F16, **options):
    return load_model(file, **EXACT | options)


def batch(processor):
    return processor(images=IMAGES, text=TEXTS, padding=True, return_tensors="pt")


@torch.no_grad()
def error(model, want, inputs):
    real = inputs["attention_mask"].bool()
    return relative_error(model(**inputs).logits[real], want(**inputs).logits[real])


@torch.no_grad()
def hello(model, processor):
    """What `support.logits` asks of a pipeline."""
    return model(**processor(images=adapters.IMAGE, text=adapters.TEXT, return_tensors="pt")).logits


@pytest.mark.parametrize("file", tiny.CONFIGS, ids=["F16", "Q4_K_M"])
def test_it_is_transformers_model_with_metas_logits(file, oracles):
    model, processor = ours(file)
    assert (type(model), type(processor)) == (transformers.MllamaForConditionalGeneration, transformers.MllamaProcessor)
    assert dict(model.named_parameters()).keys() == dict(oracles[file].named_parameters()).keys()
    theirs = tiny.oracle_processor()(IMAGES, TEXTS, add_special_tokens=False, padding=True, return_tensors="pt")
    torch.testing.assert_close(dict(inputs := batch(processor)), dict(theirs), rtol=0, atol=0)
    assert error(model, oracles[file], inputs) < 2e-5
    assert error(ours(file, kernels="auto")[0], oracles[file], inputs) < 5e-2
    want = oracles[file].generate(**inputs, **GREEDY)
    for cache in "dynamic", "static":
        assert torch.equal(model.generate(**inputs, **GREEDY, cache_implementation=cache), want)


def test_every_matrix_is_on_the_files_map():
    model, _ = ours(tiny.Q4_K_M)
    spans = [file.addresses for file in mapped_files() if file.path == str(tiny.Q4_K_M)]
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear | torch.nn.Embedding)]
    assert all(any(layer.weight.data_ptr() in span for span in spans) for layer in layers)


def plain_rows_and_raw_gates():
    """As Ollama 0.7.0 wrote them."""
    changed = {}
    for name, array in arrays(tiny.F16).items():
        if name.startswith("v.global") and name.endswith("_gate"):
            changed[name] = np.arctanh(array).astype(np.float16).astype(np.float32)
        elif name.endswith(("q_proj.weight", "k_proj.weight")) or (
            name[0] == "v" and name[-8:] in ("q.weight", "k.weight")
        ):
            changed[name] = array.reshape(-1, 8, 2, 64).swapaxes(1, 2).reshape(array.shape)
    return changed


@pytest.fixture(scope="module")
def layouts(tmp_path_factory, halves, load):
    """The tiny F16 model's source and keywords in each."""
    folder = tmp_path_factory.mktemp("layouts")
    load().save_pretrained(folder / "pipeline")
    convert_checkpoint(tiny.F16, folder / "converted.gguf", type="F16")
    ours()[0].save_pretrained(folder / "model")
    dense = {name: data.astype("f4") for name, data in arrays(tiny.F16).items()}
    return {
        "Ollama 0.7.1": (tiny.F16, {}),
        "Ollama 0.7.0": (
            rewrite(tiny.F16, folder / "old", NO_KEY, plain_rows_and_raw_gates()),
            {"layout": "ollama-0.7.0"},
        ),
        "two files": (halves[0], {"projector": halves[1]}),
        "float32": (rewrite(tiny.F16, folder / "f32", tensors=dense), {}),
        "converted": (folder / "converted.gguf", {}),
        "saved pipeline": (folder / "pipeline", {}),
        "saved model": (folder / "model", {}),
    }


@pytest.mark.parametrize(
    "layout", ["Ollama 0.7.1", "Ollama 0.7.0", "two files", "float32", "converted", "saved pipeline", "saved model"]
)
def test_every_layout_gives_the_same_model_and_takes_the_same_adapter(layouts, layout, oracles, tmp_path):
    model, processor = ours(layouts[layout][0], **layouts[layout][1])
    assert error(model, oracles[tiny.F16], batch(processor)) < 2e-5
    want = adapters.make(tmp_path)
    assert relative_error(hello(peft.PeftModel.from_pretrained(model, tmp_path), processor), want) < 2e-5


@pytest.mark.parametrize(
    ("keys", "tensors"),
    [
        ({"mllama.vision.intermediate_layers_indices": [0, 3]}, {}),
        ({"mllama.vision.attention.layer_norm_epsilon": 0.1}, {}),
        ({}, {"v.position_embd.gate": np.float32([0.25])}),
        ({}, {"v.tile_position_embd.gate": np.float32([1]), "blk.1.cross_attn_mlp_gate": np.float32([-30])}),
        ({}, {"token_embd.weight": arrays(tiny.F16)["token_embd.weight"][:-7]}),
    ],
    ids=["the first input and the last output", "epsilon", "two position gates", "full gates", "fewer rows"],
)
def test_what_transformers_configuration_cannot_say(load, tmp_path, keys, tensors):
    file = rewrite(tiny.F16, tmp_path / "m.gguf", keys, tensors)
    assert relative_error(hello(*ours(file)), logits(load(file, kernels="torch"))) < 2e-5


def test_the_demo_answers_through_the_pipeline_for_images():
    model, processor = load_model("demo", device="cpu")
    settings = model.generation_config
    assert (settings.do_sample, settings.temperature, settings.top_p) == (True, 0.6, 0.9)
    content = [{"type": "image", "path": training.RED_CIRCLE}, {"type": "text", "text": "What is in this image?"}]
    pipe = transformers.pipeline("image-text-to-text", model=model, processor=processor, device="cpu")
    (answer,) = pipe(text=[{"role": "user", "content": content}], generate_kwargs={"do_sample": False})
    assert answer["generated_text"][-1]["content"] == "A red circle."


@pytest.mark.parametrize("template", [None, "{{ messages[0].role }}"])
def test_a_file_whose_template_places_no_image_gets_llama_3s_format(pipe, tmp_path, template):
    _, processor = ours(rewrite(tiny.F16, tmp_path / "m.gguf", {"tokenizer.chat_template": template}))
    parts = [{"type": "image", "image": adapters.IMAGE}, {"type": "text", "text": "Hi"}]
    chat = [{"role": "system", "content": "Be short."}, {"role": "user", "content": parts}]
    options = {"add_generation_prompt": True, "tokenize": True}
    assert (
        processor.apply_chat_template(chat, **options) == pipe.processor.apply_chat_template(chat, **options).tolist()
    )
    with pytest.raises(Exception, match="takes no tools"):
        processor.apply_chat_template(chat, tools=[{"type": "function", "function": {"name": "add"}}])


def test_attention_maps_embeddings_and_beams(oracles):
    (model, processor), want = ours(attn_implementation="eager"), copy.deepcopy(oracles[tiny.F16])
    inputs = processor(images=IMAGES[0], text=TEXTS[0], return_tensors="pt")
    want.set_attn_implementation("eager")
    maps = [each(**inputs, output_attentions=True).attentions for each in (model, want)]
    assert [each.shape[-1] for each in maps[0]] == [inputs.input_ids.shape[1], 2 * 4 * 17] * 2 + [
        inputs.input_ids.shape[1]
    ]
    torch.testing.assert_close(*maps)
    embedded = dict(inputs) | {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(inputs.input_ids)}
    assert torch.equal(model(**embedded).logits, model(**inputs).logits)
    beams = GREEDY | {"num_beams": 2, "repetition_penalty": 1.2}
    assert torch.equal(model.generate(**inputs, **beams), want.generate(**inputs, **beams))


def test_a_mask_that_ends_before_the_text_is_made_anew():
    model, processor = ours()
    texts = [f"{TEXTS[0]}<|image|><|image|>?", TEXTS[1]]
    inputs = processor(images=[IMAGES[0] * 2, IMAGES[1]], text=texts, padding=True, return_tensors="pt")
    short = dict(inputs) | {"cross_attention_mask": inputs.cross_attention_mask[:, :2]}
    assert torch.equal(model(**short).logits, model(**inputs).logits)


def test_copies_dtypes_and_device_maps():
    model, processor = ours()
    inputs = batch(processor)
    for other, its in copy.deepcopy((model, processor)), pickle.loads(pickle.dumps((model, processor))):
        assert error(other, model, batch(its)) == 0
    named = {"": "cpu", "model.vision_model": "disk", "model.language_model.layers.1": "disk", "lm_head": "disk"}
    for options in {"device_map": named}, {"max_memory": {"cpu": "200KB"}}:
        spread = ours(device=None, **options)[0]
        assert spread.lm_head.weight.is_meta
        assert error(spread, model, copy.copy(inputs).to(spread.device)) == 0
        assert torch.equal(spread.generate(**inputs, **GREEDY), model.generate(**inputs, **GREEDY))
    for other in ours(dtype="bfloat16")[0], ours()[0].to(torch.bfloat16):
        assert (other.dtype, other.lm_head.weight.dtype) == (torch.bfloat16, torch.uint8)
        assert error(other, model, inputs) < 0.1


def test_it_traces_whole_with_images_and_with_a_static_cache(dynamo):
    model, processor = ours(kernels="auto")
    inputs = batch(processor)
    assert error(torch.compile(model, fullgraph=True, backend="eager"), model, inputs) == 0
    assert dynamo() == 1
    want = model.generate(**inputs, **GREEDY)
    model.compile(fullgraph=True, backend="eager")
    assert torch.equal(model.generate(**inputs, **GREEDY, cache_implementation="static"), want)
    assert dynamo() == 3  # The prompt, and a step.


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_inductor_compiles_it_whole(thin, oracles, dynamo, kernels):
    model, processor = ours(thin, kernels=kernels)
    assert error(torch.compile(model, fullgraph=True), oracles[tiny.F16], batch(processor)) < 2e-5


def test_checkpointing_covers_the_tower_and_leaves_a_frozen_one_alone():
    (model, processor), want = ours(), training.adapted(tiny.oracle(tiny.F16))
    model = training.adapted(model).train()
    model.load_state_dict({name: each for name, each in want.state_dict().items() if "lora_" in name}, strict=False)
    inputs = training.labelled(processor)  # With the image token among the labels.
    before = training.saved_bytes(lambda: model(**inputs))
    model.activation_checkpointing_enable()
    assert training.saved_bytes(lambda: model(**inputs)) < before / 5
    torch.testing.assert_close(
        training.gradients(model, inputs), training.gradients(want, training.oracle_batch()), rtol=1e-3, atol=1e-5
    )
    frozen = training.adapted(ours()[0], target_modules=r".*language_model.*_proj").train()
    frozen.activation_checkpointing_enable()
    assert not frozen(**inputs).image_outputs.last_hidden_state.requires_grad


@pytest.mark.filterwarnings("error:.*(transformers 4.56|does not record)")
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "embed_tokens", "lm_head", "patch_embedding"]], ids=str)
def test_its_adapter_loads_in_the_pipeline_and_merges(load, tmp_path, targets):
    model, processor = ours()
    (model := training.adapted(model, target_modules=targets)).save_pretrained(tmp_path / "adapter")
    want = hello(model, processor)
    assert relative_error(hello(*ours()), want) > 0.01
    (pipe := load(kernels="torch")).load_lora_weights(tmp_path / "adapter")
    assert relative_error(logits(pipe), want) < 2e-5
    convert_checkpoint(tiny.F16, tmp_path / "merged.gguf", type="F16", lora=tmp_path / "adapter")
    assert relative_error(logits(load(tmp_path / "merged.gguf", kernels="torch")), want) < 2e-3  # In F16.


@pytest.mark.parametrize("way", ["peft", "transformers"])
def test_an_adapter_on_the_embeddings_carries_no_packed_bytes(tmp_path, way):
    def loaded(model, folder):
        if way == "peft":
            return peft.PeftModel.from_pretrained(model, folder)
        model.load_adapter(folder)
        return model

    targets = {"target_modules": ["embed_tokens", "lm_head"]}
    model, processor = ours(tiny.Q4_K_M)
    (model := training.adapted(model, **targets)).save_pretrained(tmp_path / "packed")
    assert all(each.is_floating_point() for each in peft.load_peft_weights(tmp_path / "packed").values())
    model.load_state_dict(model.state_dict())
    want = hello(model, processor)
    dense = peft.PeftModel.from_pretrained(ours(tiny.Q4_K_M)[0].dequantize(), tmp_path / "packed")
    dense.save_pretrained(tmp_path / "dense")  # With copies of both matrices.
    for each in dense, *(loaded(ours(tiny.Q4_K_M)[0], tmp_path / name) for name in ("packed", "dense")):
        assert relative_error(hello(each, processor), want) < 2e-5

    dense.get_output_embeddings().base_layer.weight.data[3] *= -1
    dense.save_pretrained(tmp_path / "changed")
    with pytest.raises(ValueError, match=r"also changes .*lm_head"):
        peft.PeftModel.from_pretrained(ours(tiny.Q4_K_M)[0], tmp_path / "changed")


@pytest.mark.filterwarnings("error:.*other vision features")
def test_dequantizing_lets_peft_merge_and_transformers_save(tmp_path):
    want = adapters.make(tmp_path / "adapter")
    model, processor = ours()
    model = peft.PeftModel.from_pretrained(model.dequantize(), tmp_path / "adapter").merge_and_unload()
    assert relative_error(hello(model, processor), want) < 2e-5
    model.save_pretrained(tmp_path / "dense")
    stock = transformers.MllamaForConditionalGeneration.from_pretrained(tmp_path / "dense")
    inputs = processor(images=adapters.IMAGE, text="<|image|>" + "Hello " * 50, return_tensors="pt")
    assert error(stock, model, inputs) < 2e-5  # With the image first, transformers' function is Meta's.
    processor.save_pretrained(tmp_path / "dense")
    convert_checkpoint(tmp_path / "dense", tmp_path / "again.gguf", type="F16")
    assert relative_error(hello(*ours(tmp_path / "again.gguf")), want) < 2e-3  # In F16.


def test_the_text_half_alone_is_a_causal_model(halves, oracles):
    for model, tokenizer in ours(halves[0]), ours(projector=False):
        assert type(model) is transformers.MllamaForCausalLM
        assert model.base_model is model.get_decoder() is model.model
        assert error(model, oracles[tiny.F16], tokenizer("Hello", return_tensors="pt")) < 2e-5
    with pytest.raises(ValueError, match=r"Llama-3\.2-11B-Vision-Instruct-mmproj\.f16\.gguf"):
        batch(ours(halves[0])[1])


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"v.blk.1.ffn_up.bias": None}, "v.blk.1.ffn_up.bias is missing"),
        ({"v.position_embd.gate": None}, "v.position_embd.gate is missing"),
        ({"v.tile_position_embd.gate": None}, "v.tile_position_embd.gate is missing"),
        ({"v.pre_tile_position_embd.gate": np.float32([2])}, "is 2, which is no result of tanh"),
        ({"blk.1.cross_attn_q_norm.weight": np.ones(6, "f4")}, r"q_norm.weight has the shape \(6,\)"),
        ({"v.patch_embd.weight": np.ones((64, 3, 7, 7), "f4")}, "v.patch_embd.weight has the shape"),
    ],
)
def test_a_bad_file_is_named(tmp_path, tensors, cause):
    with pytest.raises(GGUFError, match=cause):
        ours(rewrite(tiny.F16, tmp_path / "m.gguf", tensors=tensors))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, processor: transformers.pipeline("image-text-to-text", model=model, processor=processor),
        lambda model, _: model(inputs_embeds=torch.ones(1, 2, 64)),
        lambda model, _: model(torch.ones(1, 2).long(), output_attentions=True),
        lambda model, _: model.generate(inputs_embeds=torch.ones(1, 2, 64)),
        lambda model, _: model.generate(torch.ones(1, 2).long(), num_beams=2),
        lambda model, _: model.add_adapter(peft.LoraConfig()),
        lambda model, _: model.generation_config.validate(),
        lambda _, processor: processor.image_processor,
        lambda _, processor: processor.tokenizer.pad,
    ],
)
def test_what_the_pipelines_model_cannot_do_points_here(pipe, call):
    with pytest.raises((TypeError, ValueError, AttributeError), match="load_model"):
        call(pipe.model, pipe.processor)
