"""Ask SmolVLM about an image: python examples/smolvlm.py MODEL.gguf IMAGE [QUESTION]"""

import sys

from mllama_gguf import load_model

source, image, *question = sys.argv[1:]

model, processor = load_model(source)  # Its mmproj file is found beside it.
text = " ".join(question) or "Describe this image."
messages = [{"role": "user", "content": [{"type": "image", "path": image}, {"type": "text", "text": text}]}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
).to(model.device)
output = model.generate(**inputs, max_new_tokens=100)
print(processor.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True).strip())
