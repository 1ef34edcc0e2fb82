"""Tools, and a script that makes a random model say what a trained one would."""

from support import only, tiny

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Today's weather.", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
CALL = '{"name": "weather", "parameters": {"city": "Zürich"}}'


def scripted(reply):
    """A logits processor for the tiny models, under which the answer is `reply(prompt)`."""

    def process(input_ids, scores):
        ids = input_ids[0].tolist()
        start = len(ids) - ids[::-1].index(tiny.TOKENIZER.token_to_id("<|end_header_id|>")) + 1
        prompt = tiny.TOKENIZER.decode(ids[:start], skip_special_tokens=False)
        return only(tiny.TOKENIZER.encode(f"{reply(prompt)}<|eot_id|>").ids[len(ids) - start], scores)

    return process


def call_then_report(prompt):
    """It calls a tool that it was offered, and then repeats the result, if it was shown its own call too."""
    _, has_result, result = prompt.partition(f"{CALL}<|eot_id|><|start_header_id|>ipython<|end_header_id|>\n\n")
    if has_result:
        return f"It is {result.partition('<|eot_id|>')[0]}."
    return CALL if '"name": "weather"' in prompt else "I have no tools."
