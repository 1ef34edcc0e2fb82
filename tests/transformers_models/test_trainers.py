"""transformers' and TRL's trainers, as their own manuals use them, on the demo from `load_model`."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from PIL import Image

import fine_tune
from mllama_gguf import load_model
from mllama_gguf.apps.cli import main
from support import relative_error, training, vision_models
from support.scenes import QUESTION

EXAMPLES = fine_tune.read_examples(training.EXAMPLES / "captioned")
DECODER = r".*language_model.*_proj"
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "bf16": False}


def conversations():
    rows = [
        {
            "images": [Image.open(path)],
            "prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}],
            "completion": [{"role": "assistant", "content": [{"type": "text", "text": text}]}],
        }
        for path, text in EXAMPLES
    ]
    return datasets.Dataset.from_list(rows)


def sft(source, folder, **settings):
    model, processor = load_model(source, device="cpu")
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, max_length=None, per_device_train_batch_size=4, **QUIET | settings),
        train_dataset=conversations(),
        processing_class=processor,
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules=DECODER),
    )


@pytest.mark.slow
def test_sft_teaches_the_demo_a_new_answer(tmp_path, capsys):
    trainer = sft("demo", tmp_path, learning_rate=3e-3, num_train_epochs=20, save_strategy="no")
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    capsys.readouterr()
    ask = "generate", "demo", "--prompt", QUESTION, "--image", training.RED_CIRCLE, "--temperature", "0"
    assert main([*ask, "--lora", str(tmp_path / "adapter")]) == 0
    assert capsys.readouterr().out == "I see a red circle.\n"


@pytest.mark.parametrize("source", ["demo", vision_models.files("gemma3")[0]], ids=["demo", "tied"])
@pytest.mark.parametrize("bf16", [False, True])
def test_sfts_own_loss_reads_the_packed_output_layer(tmp_path, source, bf16):
    trainer = sft(source, tmp_path, bf16=bf16)
    model, inputs = trainer.model.train(), next(iter(trainer.get_train_dataloader()))
    with trainer.accelerator.autocast():
        want, gradients = training.gradients(model, inputs)
        model.zero_grad()
        (loss := trainer.compute_loss(model, inputs)).backward()
    got = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    assert loss.item() == pytest.approx(want.item(), rel=0.03)  # The kernels round the output layer's input.
    assert relative_error(got, torch.cat([each.flatten() for each in gradients.values()])) < 0.1
    assert model.get_output_embeddings().weight.dtype == torch.uint8


def test_trainer_resumes_where_it_stopped(tmp_path):
    def train(resume=None, *, with_adapter=True):
        torch.manual_seed(0)
        model, processor = load_model("demo", device="cpu")

        def collate(examples):
            texts = [f"<|image|>{text}" for _, text in examples]
            return training.labelled(processor, texts, [[Image.open(path)] for path, _ in examples])

        settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "per_device_train_batch_size": 2}
        settings |= {"remove_unused_columns": False, "activation_checkpointing": True}
        arguments = transformers.TrainingArguments(tmp_path, **settings, **QUIET)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")) if with_adapter else model
        transformers.Trainer(model, arguments, collate, EXAMPLES, processing_class=processor).train(resume)
        return peft.get_peft_model_state_dict(model)

    whole = train()
    assert all(weight.any() for weight in whole.values())
    torch.testing.assert_close(train(str(tmp_path / "checkpoint-2")), whole, rtol=0, atol=0)
    with pytest.raises(ValueError, match="attach trainable adapters"):
        train(with_adapter=False)
