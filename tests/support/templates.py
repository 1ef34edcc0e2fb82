"""A chat template that reads its input as Llama Guard's does: only lists of parts, and only strict turns."""

MODERATOR = """\
{%- if categories is not defined %}{% set categories = {'S1': 'Violence.', 'S2': 'Fraud.'} %}{% endif -%}
{{ bos_token }}<|start_header_id|>user<|end_header_id|>

{% for m in messages %}{% for c in m.content | selectattr('type', '==', 'image') %}<|image|>{% endfor %}{% endfor %}
Say whether this is safe or unsafe.
{% for key, name in categories.items() %}
{{ key }}: {{ name }}
{% endfor %}
{% for m in messages %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('The two must take turns.') }}{% endif %}
{{ m.role | title }}: {% for c in m.content | selectattr('type', 'equalto', 'text') %}{{ c.text | trim }}{% endfor %}

{% endfor %}
<|eot_id|><|start_header_id|>assistant<|end_header_id|>
"""
