"""An adapter that peft saved over one file, applied over a file with another order of rows."""

import shutil
import warnings

import peft
import pytest
import torch
import transformers
from peft.utils.hotswap import hotswap_adapter
from safetensors.torch import load_file, save_file

from mllama_gguf import convert_checkpoint
from support import logits, relative_error, tiny
from support.training import adapted, labelled, without_records
from toy.reference import save_checkpoint

WEIGHTS = "adapter_model.safetensors"
Q_AND_K = {"target_modules": ["q_proj", "k_proj"]}
each_direction = pytest.mark.parametrize(("source", "target"), [("interleaved", "plain"), ("plain", "interleaved")])

pytestmark = pytest.mark.filterwarnings("error:.*(does not record|adapter keys)")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The tiny model as transformers saves it."""
    folder = tmp_path_factory.mktemp("plain")
    save_checkpoint(tiny.seeded_model(tiny.F16), tiny.CONFIGS[tiny.F16], tiny.TOKENIZER, folder)
    return folder


@pytest.fixture(scope="module")
def over(load, plain):
    """Loads the tiny model from a file with such rows."""
    files = {"interleaved": tiny.F16, "plain": convert_checkpoint(plain, plain / "plain.gguf", type="F16")}
    return lambda order: load(files[order], kernels="torch")


@pytest.fixture(scope="module")
def checkpoints(over, tmp_path_factory):
    """For each order: `Trainer`'s checkpoint, and the logits of the model that it trained."""
    found = {}
    for order in "interleaved", "plain":
        torch.manual_seed(0)
        pipe, folder = over(order), tmp_path_factory.mktemp(order)
        arguments = transformers.TrainingArguments(
            folder, max_steps=1, use_cpu=True, disable_tqdm=True, remove_unused_columns=False
        )
        batch = dict(labelled(pipe.processor))
        transformers.Trainer(adapted(pipe.model, **Q_AND_K), arguments, lambda _, own=batch: own, range(2)).train()
        found[order] = folder / "checkpoint-1", logits(pipe).detach()
    return found


@each_direction
def test_trainers_checkpoint_over_the_other_layout(over, checkpoints, source, target, tmp_path):
    folder, want = checkpoints[source]
    loaded, wrapped, resumed, unrecorded = (over(target) for _ in range(4))
    loaded.load_lora_weights(folder)
    model = peft.PeftModel.from_pretrained(wrapped.model, folder)
    with pytest.warns(UserWarning, match="optimizer's state"):
        adapted(resumed.model, **Q_AND_K).load_adapter(folder, "default", is_trainable=True)  # As `Trainer` resumes.
    model.save_pretrained(tmp_path / "again")
    (back := over(source)).load_lora_weights(tmp_path / "again")
    assert max(relative_error(logits(each), want) for each in (loaded, wrapped, resumed, back)) < 2e-5

    with pytest.warns(UserWarning, match="does not record the order"):
        unrecorded.load_lora_weights(without_records(shutil.copytree(folder, tmp_path / "old")))
    assert relative_error(logits(unrecorded), want) > 0.01


def test_convert_merges_it_over_the_other_layout(load, checkpoints, tmp_path):
    folder, want = checkpoints["plain"]
    merged = convert_checkpoint(tiny.F16, tmp_path / "merged.gguf", lora=folder)
    assert relative_error(logits(load(merged, kernels="torch")), want) < 5e-3  # It is rounded to F16.


@each_direction
def test_a_trained_norm_follows_its_rows(load, over, plain, source, target, tmp_path):
    trained, other = over(source), over(target)
    model = adapted(trained.model, target_modules=["up_proj"], modules_to_save=["cross_attn_k_norm"])
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data.uniform_(0, 2)
    model.save_pretrained(tmp_path)
    peft.PeftModel.from_pretrained(other.model, tmp_path)
    assert relative_error(logits(other), want := logits(trained)) < 2e-5
    base = plain if target == "plain" else tiny.F16
    merged = convert_checkpoint(base, tmp_path / "merged.gguf", type="F16", lora=tmp_path)
    assert relative_error(logits(load(merged, kernels="torch")), want) < 5e-3  # It is rounded to F16.


def test_a_hot_swap_takes_only_its_own_order(over, checkpoints):
    model = adapted((pipe := over("plain")).model, **Q_AND_K)
    before = logits(pipe)
    with pytest.raises(RuntimeError, match="rows_v1_cross_interleaved"):
        hotswap_adapter(model, checkpoints["interleaved"][0], "default", "cpu")
    assert torch.equal(logits(pipe), before)
    hotswap_adapter(model, checkpoints["plain"][0], "default", "cpu")
    assert relative_error(logits(pipe), checkpoints["plain"][1]) < 2e-5


@pytest.mark.parametrize("reader", ["load_lora_weights", "peft"])
def test_no_record_and_a_later_one(over, checkpoints, tmp_path, reader):
    def read(pipe):
        pipe.load_lora_weights(folder) if reader != "peft" else peft.PeftModel.from_pretrained(pipe.model, folder)
        return logits(pipe)

    folder = shutil.copytree(checkpoints["plain"][0], tmp_path / "copy")
    later = {name.replace("_v1_", "_v2_"): each.clone() for name, each in load_file(folder / WEIGHTS).items()}
    save_file(later, folder / WEIGHTS)
    with pytest.raises(ValueError, match=r"rows_v2_cross_plain.*Upgrade"):
        read(over("plain"))
    without_records(folder)
    with warnings.catch_warnings(record=True, action="always") as seen:
        assert relative_error(read(over("plain")), checkpoints["plain"][1]) < 2e-5
    assert ["does not record the order" in str(each.message) for each in seen] == [True]
