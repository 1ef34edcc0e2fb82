"""The shipped toy model, whose answer depends on the pixels."""

import runpy
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from mllama_gguf.loaders.sources import DEMO

QUESTION = "What is in this image?"
EXAMPLES = Path(__file__).parent.parent / "examples"


def drawing(color, shape, size=(320, 240)):
    """Drawn by other code than the training images."""
    image = Image.new("RGB", size, "whitesmoke")
    pen, circle = ImageDraw.Draw(image), (size[0] / 2, size[1] / 2, min(size) * 0.4)
    if shape == "circle":
        pen.circle(circle[:2], circle[2], color)
    else:
        pen.regular_polygon(circle, {"square": 4, "triangle": 3}[shape], fill=color)
    return image


def test_it_is_small():
    assert DEMO.stat().st_size <= 3_000_000


@pytest.mark.parametrize("size", [(32, 32), (56, 56), (100, 50), (50, 160), (640, 480), (1200, 300), (3000, 4000)])
def test_it_names_every_color_and_shape(demo, size):
    kinds = [(c, s) for c in ("red", "green", "blue", "yellow") for s in ("circle", "square", "triangle")]
    result = demo([QUESTION] * 12, [drawing(*kind, size) for kind in kinds], temperature=0)
    assert result.texts == [f"A {color} {shape}." for color, shape in kinds]
    assert result.finish_reasons == ["stop"] * 12


def test_a_conversation_follows_its_latest_image(demo):
    messages = [{"role": "system", "content": "Be brief."}]
    for image, question, want in [
        (drawing("red", "square"), QUESTION, "A red square."),
        (drawing("blue", "circle"), QUESTION, "A blue circle."),
        (None, "What color is it?", "It is blue."),
    ]:
        parts = [{"type": "image", "image": image}] if image else []
        messages.append({"role": "user", "content": [*parts, {"type": "text", "text": question}]})
        assert demo(messages=messages, temperature=0).texts == [want]
        messages.append({"role": "assistant", "content": want})


def test_a_stop_string_across_tokens(demo):
    stream = demo.stream(QUESTION, drawing("green", "triangle"), temperature=0, stop="en tri")
    assert "".join(stream) == "A gre"
    assert stream.result.finish_reasons == ["stop"]


@pytest.mark.parametrize(
    ("script", "lines"),
    [("describe.py", ["A red circle."]), ("batch_and_chat.py", ["A red circle.", "I see no image.", "It is red."])],
)
def test_the_examples(script, lines, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [script])
    runpy.run_path(str(EXAMPLES / script))
    assert capsys.readouterr().out.splitlines() == lines
