"""A batch with and without an image, then a second turn that reuses the image's keys."""

from pathlib import Path

from mllama_gguf import MllamaPipeline

image, question = Path(__file__).with_name("red-circle.png"), "What is in this image?"
pipe = MllamaPipeline.from_single_file("demo")

seen, unseen = pipe([question, question], image=[image, None], temperature=0).texts
print(seen, unseen, sep="\n")

messages = [
    {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]},
    {"role": "assistant", "content": seen},
    {"role": "user", "content": "What color is it?"},
]
print(pipe(messages=messages, temperature=0).texts[0])
