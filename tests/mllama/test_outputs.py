"""The loss, hidden states and image features, against transformers."""

import pytest
import torch

from support import relative_error, tiny
from support.training import IMAGES, TEXTS, labelled, oracle_batch


@pytest.mark.parametrize("given", [(TEXTS, IMAGES), (["<|begin_of_text|>Hi", "<|begin_of_text|>Hello"], None)])
@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": torch.tensor(40)}])
def test_the_loss_and_the_hidden_states(pipe, oracles, given, options):
    inputs, options = labelled(pipe.processor, *given), options | {"output_hidden_states": True, "use_cache": False}
    want = oracles[tiny.F16](**oracle_batch(*given), **options)
    got, present = pipe.model(**inputs, **options), inputs["attention_mask"].bool()
    assert relative_error(got.loss, want.loss) < 1e-6
    for ours, theirs in zip(got.hidden_states, want.hidden_states, strict=True):
        assert relative_error(ours[present], theirs[present]) < 2e-5
    loss, logits, _ = pipe.model(**inputs, **options, return_dict=False)
    assert (loss, logits.shape) == (got[0], want.logits.shape)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("masked", [True, False])
def test_a_padded_batch_has_the_loss_of_its_rows(pipe, oracles, side, masked):
    alone = [oracle_batch([text], [images]) for text, images in zip(TEXTS, IMAGES, strict=True)]
    counts = [(row.labels[:, 1:] != -100).sum() for row in alone]
    total = sum(oracles[tiny.F16](**row).loss * count for row, count in zip(alone, counts, strict=True))
    inputs = pipe.processor(IMAGES, TEXTS, padding_side=side)
    assert not inputs.attention_mask.all()
    labels = inputs.input_ids.masked_fill((inputs.attention_mask == 0) & masked, -100)
    assert relative_error(pipe.model(**inputs, labels=labels).loss, total / sum(counts)) < 1e-6
    kept = labels.shape[1] - 1
    shorter = pipe.model(**inputs, labels=labels[:, 1:], logits_to_keep=kept).loss
    labels[:, 1] = -100
    assert relative_error(shorter, pipe.model(**inputs, labels=labels).loss) < 1e-6


@pytest.mark.parametrize("keep", [0, 1, 3, torch.tensor([0, 4])])
def test_logits_to_keep(pipe, oracles, keep):
    inputs = tiny.oracle_processor()(IMAGES[0], TEXTS[0], return_tensors="pt")
    got = pipe.model(**inputs, logits_to_keep=keep)
    assert relative_error(got[0], oracles[tiny.F16](**inputs, logits_to_keep=keep).logits) < 2e-5


def test_image_features(pipe, oracles):
    theirs, inputs = oracles[tiny.F16].model, pipe.processor(images=IMAGES)
    tower = theirs.vision_model(**tiny.oracle_processor()(IMAGES, return_tensors="pt")).last_hidden_state
    real = inputs.aspect_ratio_mask.bool()
    want = theirs.multi_modal_projector(tower)[:, :, : real.shape[2]]
    assert relative_error(pipe.model(**inputs).image_features[real], want[real]) < 2e-5


def test_they_compile_whole(load, thin, dynamo):
    pipe = load(thin)
    inputs = labelled(pipe.processor) | {"output_hidden_states": True}
    got, want = torch.compile(pipe.model, fullgraph=True, backend="eager")(**inputs), pipe.model(**inputs)
    torch.testing.assert_close((got.loss, got.hidden_states), (want.loss, want.hidden_states))


def test_what_is_not_supported_is_named(pipe):
    inputs = labelled(pipe.processor)
    for name in "output_attentions", "inputs_embeds", "past_key_values", "position_ids", "lables":
        with pytest.raises(TypeError, match=name):
            pipe.model(**inputs, **{name: True})
    with pytest.raises(ValueError, match="labels must have the shape"):
        pipe.model(**inputs, logits_to_keep=1)
