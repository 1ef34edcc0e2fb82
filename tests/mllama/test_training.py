"""peft over packed weights, against peft over transformers' model."""

import copy
import pickle
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mllama_gguf import convert_checkpoint
from mllama_gguf.mllama.names import file_name, gguf_name
from support import adapters, llama, logits, logits_of_each_step, relative_error, tiny
from support.training import adapted, gradients, labelled, oracle_batch, saved_bytes, without_records
from toy.reference import save_checkpoint

SETTINGS = [
    {},
    {"target_modules": ["q_proj", "v_proj", "gate_proj"], "task_type": None},
    {"target_modules": r".*language_model.*\.(q|k)_proj", "use_rslora": True},
    {
        "exclude_modules": r".*vision_model.*",
        "rank_pattern": {"k_proj": 2},
        "alpha_pattern": {"layers.0.mlp.up_proj": 9},
    },
    {"target_modules": ["q_proj", "fc1"], "layers_to_transform": [0], "layers_pattern": "layers"},
    {"target_modules": ["embed_tokens", "lm_head", "patch_embedding", "multi_modal_projector"]},
]


def ranks(model, name_of):
    layers = model.get_base_model().named_modules()
    return {name_of(f"{path}.weight"): (each.r, each.scaling) for path, each in layers if hasattr(each, "lora_A")}


def take_weights(ours, theirs):
    result = peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(theirs, save_embedding_layers=False))
    assert not result.unexpected_keys
    assert not [name for name in result.missing_keys if "lora_" in name]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: " ".join(settings))
def test_the_same_layers_loss_and_gradients(load, settings, tmp_path):
    pipe = load(tiny.Q4_K_M, kernels="torch")
    ours, theirs = adapted(pipe.model, **settings), adapted(tiny.oracle(tiny.Q4_K_M), **settings)
    assert ranks(ours, file_name) == ranks(theirs, gguf_name)
    take_weights(ours, theirs)
    (loss, got), (their_loss, want) = gradients(ours, labelled(pipe.processor)), gradients(theirs, oracle_batch())
    assert relative_error(loss, their_loss) < 1e-5

    # With the gradients as its weights, the saved adapter holds them under transformers' names and in its order.
    with torch.no_grad():
        for name, gradient in got.items():
            ours.get_parameter(name).copy_(gradient)
    pipe.save_lora_weights(tmp_path)
    saved = peft.load_peft_weights(str(tmp_path), "cpu")
    assert len(saved) == len(want)
    for name, gradient in want.items():
        assert relative_error(saved[name.replace(".default", "")], gradient) < 1e-4, name


@pytest.mark.parametrize(("options", "limit"), [({}, 0.1), ({"dtype": torch.bfloat16, "kernels": "torch"}, 0.1)])
def test_gradients_on_the_kernels_and_in_bfloat16(load, options, limit):
    exact, other = load(tiny.Q4_K_M, kernels="torch"), load(tiny.Q4_K_M, **options)
    models, inputs = [adapted(exact.model), adapted(other.model)], labelled(exact.processor)
    take_weights(models[1], models[0])
    want, got = (torch.cat([each.flatten() for each in gradients(model, inputs)[1].values()]) for model in models)
    assert relative_error(got, want) < limit


@pytest.mark.parametrize("kernels", ["torch", "auto"])
@pytest.mark.parametrize("enable", ["gradient_checkpointing_enable", "activation_checkpointing_enable"])
def test_checkpointing_keeps_less_and_changes_no_gradient(load, kernels, enable):
    def run():
        torch.manual_seed(0)
        return gradients(model, inputs), saved_bytes(lambda: model(**inputs))

    pipe = load(kernels=kernels)
    model, inputs = adapted(pipe.model, lora_dropout=0.1).train(), labelled(pipe.processor)
    want, without = run()
    getattr(model, enable)({"use_reentrant": True})
    got, kept = run()
    torch.testing.assert_close(got, want)
    assert kept < without / 8
    model.gradient_checkpointing_disable()
    assert run()[1] == without


@pytest.mark.parametrize("kernels", ["torch", "auto"])
@pytest.mark.parametrize("optimizer", ["plain", "fused", "through .data", "frozen to generate"])
def test_generating_between_steps_uses_no_stale_kv(load, kernels, optimizer):
    def answer():
        return logits_of_each_step(pipe, "Hello there", adapters.IMAGE)

    pipe = load(kernels=kernels)
    model = adapted(pipe.model, lora_dropout=0.5)
    weights = [each for each in model.parameters() if each.requires_grad]
    adam = torch.optim.AdamW(weights, 0.01, fused=optimizer != "plain")
    model.train()
    answer()  # With dropout.
    for _ in range(2):
        model.eval()
        for weight in weights:
            weight.requires_grad_(optimizer != "frozen to generate")
        got = answer()
        assert pipe("Hello there", adapters.IMAGE, max_new_tokens=1).stats.cached_tokens
        pipe.reset()
        assert torch.equal(got, answer())
        for weight in weights:
            weight.requires_grad_(True)
        gradients(model, labelled(pipe.processor))
        if optimizer == "through .data":
            weights[0].data.neg_()
        else:
            adam.step()
    assert not torch.equal(answer(), got)


def test_pefts_model_generates_and_can_be_the_pipelines(pipe, tmp_path):
    ours, theirs = adapted(pipe.model).eval(), adapted(tiny.oracle(tiny.F16)).eval()
    take_weights(ours, theirs)
    inputs, greedy = tiny.oracle_processor()(adapters.IMAGE, adapters.TEXT, return_tensors="pt"), {"do_sample": False}
    want = theirs.generate(**inputs, **greedy, max_new_tokens=5)
    for each in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert torch.equal(each.generate(**inputs, **greedy, max_new_tokens=5), want)
    with ours.disable_adapter(), theirs.disable_adapter():
        assert torch.equal(*(each.generate(**inputs, **greedy, max_new_tokens=5) for each in (ours, theirs)))
    with pytest.raises(ValueError, match="adapter_names"):
        ours.generate(**inputs, adapter_names=["__base__"])
    pipe.model = ours
    assert torch.equal(pipe.model.generate(**inputs, **greedy, max_new_tokens=5), want)
    assert pipe._engine.worker
    pipe.save_lora_weights(tmp_path)
    for method in ours.merge_and_unload, ours.merge_adapter:
        with pytest.raises(ValueError, match=r"convert MODEL\.gguf OUT\.gguf --lora"):
            method()
    assert not hasattr(ours.unload().blk[0].attn_q, "lora_A")


def test_trainer_takes_the_same_steps(load, tmp_path):
    pipe = load(kernels="torch")
    ours, theirs = adapted(pipe.model), adapted(tiny.oracle(tiny.F16))
    take_weights(ours, theirs)
    settings = {"max_steps": 2, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 1, "optim": "sgd"}
    settings |= {"learning_rate": 0.1, "activation_checkpointing": True, "remove_unused_columns": False}
    for model, batch, folder in (ours, labelled(pipe.processor), "ours"), (theirs, oracle_batch(), "theirs"):
        arguments = transformers.TrainingArguments(tmp_path / folder, use_cpu=True, disable_tqdm=True, **settings)
        saved = pipe.processor if model is ours else None
        transformers.Trainer(
            model, arguments, lambda _, batch=batch: dict(batch), range(4), processing_class=saved
        ).train()
    want = tiny.oracle_logits(theirs.eval(), adapters.TEXT, [adapters.IMAGE]).detach()
    (fresh := load(kernels="torch")).load_lora_weights(tmp_path / "ours" / "checkpoint-2")
    assert relative_error(logits(fresh), want) < 2e-5


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("architecture", ["llama", "mllama"])
def test_trainers_loss_is_that_of_the_next_tokens(load, tmp_path, architecture, smoothing):
    llama.make(tmp_path / "llama.gguf")
    pipe = load(tmp_path / "llama.gguf" if architecture == "llama" else tiny.F16, kernels="torch")
    model, batch = adapted(pipe.model, target_modules=["up_proj"]), labelled(pipe.processor, ["Hi!", "Hello"], None)
    scores = model(**batch).logits[:, :-1].mT
    want = torch.nn.functional.cross_entropy(scores, batch.labels[:, 1:], label_smoothing=smoothing)
    settings = {"label_smoothing_factor": smoothing, "max_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, remove_unused_columns=False, **settings)
    got = transformers.Trainer(model, arguments, lambda _: dict(batch), range(2)).train().training_loss
    assert got == pytest.approx(want.item(), rel=1e-5)


def test_prepare_model_for_kbit_training(load):
    pipe = load(tiny.Q4_K_M, dtype=torch.bfloat16)
    model = adapted(peft.prepare_model_for_kbit_training(pipe.model))
    with torch.autocast("cpu", torch.bfloat16):
        assert gradients(model, labelled(pipe.processor))[0].isfinite()
    assert pipe("Hi", adapters.IMAGE, max_new_tokens=2).sequences


def test_the_backward_pass_compiles_whole(load, thin, dynamo):
    pipe = load(thin, kernels="torch")
    model, inputs = (
        adapted(pipe.model, target_modules=["layers.0.self_attn.v_proj"], exclude_modules=".*vision.*"),
        labelled(pipe.processor, ["Hello"], None),
    )
    model.gradient_checkpointing_enable()
    want = gradients(model, inputs)
    pipe.model.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(model, inputs), want)
    assert dynamo() == 1


@pytest.mark.parametrize("settings", [SETTINGS[0], *SETTINGS[3::2]], ids=["all", "patterns", "embeddings"])
def test_everything_loads_a_saved_adapter(load, settings, tmp_path):
    pipe = load(kernels="torch")
    model, before = adapted(pipe.model, **settings), logits(load(kernels="torch"))
    pipe.save_lora_weights(tmp_path / "ours")
    model.save_pretrained(tmp_path / "pefts")
    want = logits(pipe).detach()
    assert relative_error(before, want) > 0.05

    with warnings.catch_warnings(action="error", category=UserWarning):
        theirs = peft.PeftModel.from_pretrained(tiny.oracle(tiny.F16), tmp_path / "ours")
    assert relative_error(tiny.oracle_logits(theirs, adapters.TEXT, [adapters.IMAGE]), want) < 2e-5
    for folder in tmp_path / "ours", tmp_path / "pefts":
        loaded, wrapped = load(kernels="torch"), load(kernels="torch")
        loaded.load_lora_weights(folder)
        peft.PeftModel.from_pretrained(wrapped.model, folder)
        assert max(relative_error(logits(each), want) for each in (loaded, wrapped)) < 2e-5
        merged = convert_checkpoint(tiny.F16, tmp_path / "merged.gguf", lora=folder, overwrite=True)
        assert relative_error(logits(load(merged, kernels="torch")), want) < 5e-3  # It is rounded to F16.


def test_an_adapter_that_does_not_record_its_rows_is_tied_to_its_file(pipe, tmp_path):
    adapted(pipe.model, target_modules=["attn_q"]).save_pretrained(tmp_path / "lora")
    save_checkpoint(tiny.seeded_model(tiny.F16), tiny.CONFIGS[tiny.F16], tiny.TOKENIZER, tmp_path)
    with pytest.raises(ValueError, match="write it with save_lora_weights"):
        convert_checkpoint(tmp_path, tmp_path / "out.gguf", type="F16", lora=without_records(tmp_path / "lora"))


def test_several_adapters_are_saved_as_their_sum(pipe, load, tmp_path):
    model = adapted(pipe.model, target_modules=["q_proj"])
    alone = logits(pipe).detach()
    adapters.make(tmp_path / "other", r=3, target_modules=["q_proj", "up_proj"])
    pipe.load_lora_weights(tmp_path / "other", scale=-0.5)
    for name, want in (None, logits(pipe)), ("default", alone):
        pipe.save_lora_weights(tmp_path / "saved", name)
        (fresh := load(kernels="torch")).load_lora_weights(tmp_path / "saved")
        assert relative_error(logits(fresh), want) < 2e-5
    assert relative_error(logits(pipe), alone) > 0.01
    with pytest.raises(ValueError, match="only as the model's first"):
        model.load_adapter(tmp_path / "other", "third")


def test_the_pipelines_adapters_leave_a_trained_one_trainable(pipe, load, tmp_path):
    adapters.make(tmp_path, target_modules=["q_proj"])
    model, inputs = adapted(pipe.model, target_modules=["q_proj"]).train(), labelled(pipe.processor)
    want = gradients(model, inputs)
    pipe.load_lora_weights(tmp_path)
    pipe.set_adapters([])
    pipe.set_adapters("default")
    torch.testing.assert_close(gradients(model, inputs), want)
    assert pipe.model.training


def test_peft_never_turns_off_a_loaded_adapter(pipe, tmp_path):
    want = adapters.make(tmp_path, target_modules=["q_proj"])
    pipe.load_lora_weights(tmp_path)
    for wrap in adapted, lambda model: peft.PeftModel.from_pretrained(model, tmp_path):
        with pytest.raises(ValueError, match=r"turns off the adapters that were loaded \(default_0\)"):
            wrap(pipe.model)
        assert list(pipe.model.peft_config) == ["default_0"]
        assert relative_error(logits(pipe), want) < 2e-5
    pipe.set_adapters([])
    assert adapted(pipe.model).active_adapters == ["default"]


@pytest.mark.filterwarnings("error:.*adapter keys")
def test_peft_takes_copies_of_the_embeddings_but_no_changed_weight(load, tmp_path):
    want = adapters.make(tmp_path, with_embeddings=True, target_modules=["q_proj", "embed_tokens"])
    peft.PeftModel.from_pretrained((pipe := load(kernels="torch")).model, tmp_path)
    assert relative_error(logits(pipe), want) < 2e-5

    stored = {name: each.clone() for name, each in load_file(tmp_path / "adapter_model.safetensors").items()}
    table = next(name for name in stored if name.endswith("embed_tokens.base_layer.weight"))
    norm = "base_model.model.model.language_model.norm.weight"
    for changed in {table: -stored[table]}, {table: stored[table].repeat(2, 1)}, {norm: torch.ones(64)}:
        save_file(stored | changed, tmp_path / "adapter_model.safetensors")
        with pytest.raises(ValueError, match=r"also changes (embed_tokens|norm).*convert --lora"):
            peft.PeftModel.from_pretrained(load().model, tmp_path)


def test_peft_loads_what_it_saved_from_a_compiled_model(pipe, load, tmp_path):
    adapted(torch.compile(pipe.model, backend="eager"), target_modules=["q_proj"]).save_pretrained(tmp_path)
    peft.PeftModel.from_pretrained((fresh := load(kernels="torch")).model, tmp_path)
    assert torch.equal(logits(fresh), logits(pipe))


def test_a_text_only_adapter(load, tmp_path):
    oracle = llama.make(tmp_path / "llama.gguf")
    pipe = load(tmp_path / "llama.gguf", kernels="torch")
    adapted(pipe.model)
    pipe.save_lora_weights(tmp_path / "lora")
    inputs = pipe.processor(llama.TEXT)
    want = peft.PeftModel.from_pretrained(oracle, tmp_path / "lora")(**inputs).logits
    assert relative_error(pipe.model(**inputs).logits.detach(), want) < 2e-5


def test_what_cannot_be_trained_or_saved_is_named_and_nothing_is_lost(pipe, load, tmp_path):
    with pytest.raises(ValueError, match="no active adapter"):
        pipe.save_lora_weights(tmp_path)
    refused = [{"modules_to_save": [name]} for name in ("lm_head", "output", "norm")]
    for settings in *refused, {"use_dora": True}, {"init_lora_weights": "pissa"}, {"trainable_token_indices": [1]}:
        with pytest.raises(ValueError, match=f"{next(iter(settings))}.*packed"):
            peft.get_peft_model(pipe.model, peft.LoraConfig(target_modules=["q_proj"], **settings))
    with pytest.raises(ValueError, match="c_attn"):
        adapted(pipe.model, target_modules=["c_attn"])
    model = adapted(pipe.model)
    pipe.save_lora_weights(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    next(each for each in model.parameters() if each.requires_grad).data.fill_(torch.nan)
    with pytest.raises(ValueError, match="diverged"):
        pipe.save_lora_weights(tmp_path)
    adapted((other := load()).model, modules_to_save=["output_norm"])
    with pytest.raises(ValueError, match="uses modules_to_save"):
        other.save_lora_weights(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert before.keys() == {"adapter_config.json", "adapter_model.safetensors"}
