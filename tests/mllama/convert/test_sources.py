"""Every kind of source, against transformers and against Ollama's converter."""

import json
import warnings
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Q
from safetensors.torch import load_file, save_file

from mllama_gguf import GGUFError, MllamaPipeline, convert_checkpoint
from mllama_gguf.apps.cli import main
from mllama_gguf.mllama.convert.mixes import MIXES
from support import adapters, files, llama, logits, relative_error, tiny


def types_of(path):
    return {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}


def test_f16_gives_the_references_logits(hf, out, load, oracles):
    with warnings.catch_warnings(action="error", category=UserWarning):
        pipe = load(convert_checkpoint(hf, out, type="F16"), kernels="torch")
    assert relative_error(logits(pipe), tiny.oracle_logits(oracles[tiny.F16], adapters.TEXT, [adapters.IMAGE])) < 2e-5
    want = load(kernels="torch")("Hi", adapters.IMAGE, temperature=0, max_new_tokens=4)
    assert pipe("Hi", adapters.IMAGE, temperature=0, max_new_tokens=4).sequences == want.sequences


def test_it_writes_what_ollama_reads(hf, out):
    """Its converter's keys, types and tensors, except that rows stay with their norms."""
    ours, theirs = gguf.GGUFReader(convert_checkpoint(hf, out, type="f16")), gguf.GGUFReader(tiny.F16)
    for name, field in theirs.fields.items():
        if name.startswith("mllama.") or name.endswith(("_id", "_ids", "tokens", "merges", "token_type", "template")):
            assert (ours.fields[name].types, ours.fields[name].contents()) == (field.types, field.contents()), name
    got, want = files.arrays(out), files.arrays(tiny.F16)
    assert got.keys() == want.keys()
    for name, values in want.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")) or (
            name[0] == "v" and name[-13:-7] in ("attn_q", "attn_k")
        ):
            values = values.reshape(-1, 8, 2, 64).swapaxes(1, 2).reshape(values.shape)
        np.testing.assert_allclose(got[name], values, rtol=1e-5, err_msg=name)


def test_what_todays_transformers_saves(hf, out, load, pipe):
    """In shards, with the newer names of tensors and of the rope's settings, and the template in its own file."""
    template = json.loads((hf / "tokenizer_config.json").read_bytes()).pop("chat_template")
    (hf / "tokenizer_config.json").write_text('{"eos_token": {"content": "<|eot_id|>"}}')
    (hf / "chat_template.jinja").write_text(template)
    (hf / "model.safetensors").unlink()
    model = tiny.seeded_model(tiny.F16)
    model.save_pretrained(hf, max_shard_size="1MB", save_original_format=False)
    assert "rope_parameters" in (hf / "config.json").read_text()
    assert "model.language_model." in (hf / "model.safetensors.index.json").read_text()
    with pytest.warns(UserWarning, match="other vision features"):
        converted = load(convert_checkpoint(hf, out, type="F16"), kernels="torch")
    assert relative_error(logits(converted), logits(pipe)) < 2e-5
    assert converted.processor.prompter.template == template


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True},
        {"head_dim": 32, "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500}},
        {"rope_parameters": tiny.CONFIGS[tiny.F16]["text_config"]["rope_scaling"] | {"rope_theta": 5e5}},
    ],
)
def test_a_text_only_llama(tmp_path, out, load, settings):
    model = llama.make(tmp_path / "unused.gguf", **settings).bfloat16()
    model.save_pretrained(tmp_path / "hf")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=llama.TOKENIZER, eos_token="<|im_end|>")
    tokenizer.save_pretrained(tmp_path / "hf")
    pipe = load(convert_checkpoint(tmp_path / "hf", out, type="BF16"), kernels="torch")
    ids = pipe.processor(text=llama.TEXT)["input_ids"]
    assert ids.tolist() == [llama.TOKENIZER.encode(llama.TEXT).ids]
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "hf", dtype=torch.float32, use_kernels=False)
    assert relative_error(pipe.model(ids).logits, theirs(ids).logits.detach()) < 2e-5


def test_a_repository_gives_only_what_is_needed(hf, out, hub, load, pipe, tiny_logits):
    extras = {"original/consolidated.pth": b"pickled", "other.gguf": b"GGUF"}
    hub.add("org/tune", {path.name: path for path in hf.iterdir()} | extras)
    converted = load(convert_checkpoint("org/tune", out, type="F16"), kernels="torch")
    assert relative_error(logits(converted), logits(pipe)) < 2e-5
    assert not [path for path in out.parents[1].rglob("*") if path.name in ("consolidated.pth", "other.gguf")]
    hub.add("org/tune-GGUF", {"tune.F16.gguf": tiny.F16, "config.json": b'{"model_type": "mllama"}'})
    assert torch.equal(logits(load(convert_checkpoint("org/tune-GGUF", out, overwrite=True))), tiny_logits)


def test_every_mix_is_smaller_and_further_than_the_last(wide, tmp_path, load):
    sizes, errors, exact = [], [], None
    for mix in ["F16", *(mix for mix in MIXES if "16" not in mix)]:
        got = logits(load(path := convert_checkpoint(wide, tmp_path / mix, type=mix), kernels="torch"))
        exact = got if exact is None else exact
        sizes.append(path.stat().st_size)
        errors.append(relative_error(got, exact))
        assert {qtype for name, qtype in types_of(path).items() if name.startswith(("v.", "mm."))} == {Q.F16, Q.F32}
    assert sizes == sorted(sizes, reverse=True)
    assert errors == sorted(errors)
    assert errors[1] < 0.02
    ours, ollamas = types_of(tmp_path / "Q4_K_M"), types_of(tiny.Q4_K_M)
    assert all(ours[name] == ollamas[name] for name in ours if ("ffn" in name and name[0] == "b") or "out" in name)
    assert ours["blk.4.attn_v.weight"] == Q.Q6_K


def test_rows_that_a_block_does_not_divide_fall_back(hf, out, load, tiny_logits):
    with pytest.warns(UserWarning, match=r"fall back: .*\d+ from Q4_K to Q5_0"):
        types = types_of(convert_checkpoint(hf, out, type="Q4_K_M", vision_type="Q6_K"))
    names = "blk.0.attn_q", "blk.0.ffn_down", "output", "v.blk.0.attn_q", "v.blk.0.ffn_down", "v.patch_embd"
    assert [types[f"{name}.weight"] for name in names] == [Q.Q5_0, Q.Q4_K, Q.Q8_0, Q.Q8_0, Q.Q6_K, Q.F16]
    assert relative_error(logits(load(out)), tiny_logits) < 0.15


def test_two_files_merge_with_their_weights_untouched(halves, out, load, tiny_logits, capsys):
    assert main(["convert", str(halves[0]), str(out), "--projector", str(halves[1])]) == 0
    assert "100%" in capsys.readouterr().err
    assert torch.equal(logits(load(out)), tiny_logits)
    for name, want in files.arrays(tiny.F16).items():
        if name.endswith(("q_norm.weight", "k_norm.weight")):  # Now in the order of the rows, as Ollama needs.
            want = want.reshape(2, -1).T.flatten()
        np.testing.assert_array_equal(files.arrays(out)[name], want, strict=True)
    assert main(["inspect", str(out)]) == 0
    assert "converted" in capsys.readouterr().out


def test_a_text_half_alone_can_be_paired_later(halves, out, load, tiny_logits):
    with pytest.warns(UserWarning, match="takes no images"):
        convert_checkpoint(halves[0], out)
    assert torch.equal(logits(load(out, projector=halves[1])), tiny_logits)


def test_converting_again_changes_nothing(tmp_path, load):
    first = convert_checkpoint(tiny.Q4_K_M, tmp_path / "first")
    assert convert_checkpoint(first, tmp_path / "second").read_bytes() == first.read_bytes()
    with pytest.warns(UserWarning, match="quantized a second time"):
        convert_checkpoint(first, first, type="Q8_0", overwrite=True)
    assert relative_error(logits(load(first, kernels="torch")), logits(load(tiny.Q4_K_M, kernels="torch"))) < 0.02


def test_a_saved_pipeline_of_the_first_format(out, load):
    saved = Path(__file__).parents[2] / "data" / "saved-1"
    want = logits(MllamaPipeline.from_pretrained(saved, device="cpu", kernels="torch"))
    assert relative_error(logits(load(convert_checkpoint(saved, out), kernels="torch")), want) < 1e-6


def test_the_layout_is_read_and_never_guessed(hf, out, load, tmp_path):
    """Gates that saturate or are closed look raw."""
    tensors = {name: tensor.clone() for name, tensor in load_file(hf / "model.safetensors").items()}
    tensors["vision_model.global_transformer.layers.0.gate_attn"].fill_(30)
    tensors["vision_model.global_transformer.layers.0.gate_ffn"].fill_(0)
    save_file(tensors, hf / "model.safetensors")
    assert load(convert_checkpoint(hf, out, type="F16")).model.v.global_blk[0].attn_gate == 1
    with pytest.raises(GGUFError, match="records its own layout"):
        load(out, layout="raw-gates")
    with pytest.raises(GGUFError, match=r"layout_version is 2.*Upgrade"):
        load(files.rewrite(out, tmp_path / "later.gguf", {"mllama-gguf.layout_version": 2}))


@pytest.mark.parametrize("source", ["hf", "gguf"])
def test_an_adapter_is_merged_in(source, hf, out, tmp_path, load):
    targets = ["q_proj", "k_proj", "v_proj", "fc1", "down_proj", "embed_tokens"]
    saved = ["lm_head", "multi_modal_projector"]
    want = adapters.make(tmp_path / "lora", scale=0.5, target_modules=targets, modules_to_save=saved)
    flags = ["--lora", str(tmp_path / "lora"), "--lora-scale", "0.5", "--type", "F16"]
    assert main(["convert", str(hf if source == "hf" else tiny.F16), str(out), *flags]) == 0
    assert relative_error(logits(load(out, kernels="torch")), want) < 2e-3  # The sums are rounded to 16 bits.


def test_an_embedding_that_was_trained_outright_and_saved_again(hf, out, tmp_path, load):
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    want = adapters.make(tmp_path / "lora", with_embeddings=True, **settings)
    convert_checkpoint(hf, out, type="F16", lora=tmp_path / "lora")
    assert relative_error(logits(load(out, kernels="torch")), want) < 2e-3


def test_an_adapter_brings_the_embedding_and_the_template_that_it_was_trained_with(hf, out, tmp_path, load):
    want = adapters.make(tmp_path / "lora", target_modules=["embed_tokens"])
    (tmp_path / "lora" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    tensors = {name: tensor.clone() for name, tensor in load_file(hf / "model.safetensors").items()}
    tensors["language_model.model.embed_tokens.weight"][tiny.TOKENIZER.token_to_id("H")] = 0
    save_file(tensors, hf / "model.safetensors")
    with pytest.warns(UserWarning, match="its own chat template"):
        pipe = load(convert_checkpoint(hf, out, type="F16", lora=tmp_path / "lora"), kernels="torch")
    assert relative_error(logits(pipe), want) < 2e-3
    assert pipe.processor.prompter.template == "{{ messages[0].content }}"


def test_a_head_that_was_trained_apart_stays_untied(tmp_path, out):
    llama.make(tmp_path / "unused.gguf").save_pretrained(hf := tmp_path / "hf")
    llama.TOKENIZER.save(str(hf / "tokenizer.json"))
    config = json.loads((hf / "config.json").read_bytes()) | {"tie_word_embeddings": True}
    (hf / "config.json").write_text(json.dumps(config))
    assert "output.weight" in types_of(convert_checkpoint(hf, out, type="F16"))


def test_what_lies_beside_the_weights_is_not_passed_over_in_silence(hf, out):
    (hf / "tuned.safetensors").touch()
    with pytest.raises(ValueError, match="give the checkpoint's folder"):
        convert_checkpoint(hf / "tuned.safetensors", out, type="F16")
    (hf / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="also holds an adapter"):
        convert_checkpoint(hf / "model.safetensors", out, type="F16")
