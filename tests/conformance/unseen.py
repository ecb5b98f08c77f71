"""Synthetic templates, each with a behaviour of some real ones.

Their tokens are not in the registry, so they test what `from_model` infers.
"""

from conformance.targets import ConformanceTarget
from special_token_guard.audit.local import build_tokenizer

_TEXT = """
{%- macro text(content) -%}
  {%- if content is string -%}{{ content }}
  {%- else -%}
    {%- for part in content if part.text is defined -%}{{ part.text | trim }}{%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
"""

# name: (template, special tokens, added tokens without the flag)
MODELS = {
    "prints every field": (
        """
        {%- for t in tools or [] %}⟦open⟧tools\n{{ t | tojson }}⟦shut⟧{% endfor %}
        {%- for d in documents or [] %}⟦open⟧doc\n{{ d.title }}{{ d.text }}⟦shut⟧{% endfor %}
        {{- model_identity }}
        {%- for m in messages %}⟦open⟧{{ m.role }} {{ m.name }}{{ m.tool_call_id }}
        {{- '\n' }}{{ m.reasoning_content }}{{ text(m.content) }}
        {%- for c in m.tool_calls or [] %}⟦invoke⟧{{ c.function.name }}{{ c.function.arguments }}
        {%- endfor %}⟦shut⟧{% endfor %}""",
        ["⟦open⟧"],
        ["⟦shut⟧", "⟦invoke⟧"],
    ),
    "composes tokens from roles": (
        "{%- for m in messages %}<:{{ m.role }}:>{{ text(m.content) }}<:stop:>{% endfor %}",
        ["<:system:>", "<:user:>", "<:assistant:>", "<:stop:>"],
        [],
    ),
    "prints keys as tags": (
        """
        {%- for m in messages %}<go>{{ m.role }}\n{{ text(m.content) }}
        {%- for c in m.tool_calls or [] %}<call={{ c.function.name }}>
        {%- for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}</{{ k }}>{% endfor %}
        {%- endfor %}</go>{% endfor %}""",
        [],
        ["<go>", "</go>"],
    ),
    "has tokens that overlap": (
        "{%- for m in messages %}}=a{{ '{' }}{{ m.role }}\n{{ text(m.content) }}"
        "{{ '{z=}' }}{% endfor %}",
        ["}=a{", "{z=}"],
        [],
    ),
    "joins messages": (
        """
        {%- for m in messages %}
        {%- if loop.first or loop.previtem.role != m.role %}[[turn]]{{ m.role }}: {% endif %}
        {{- text(m.content) | trim }}{% endfor %}""",
        ["[[turn]]"],
        [],
    ),
    "strips directives and reasoning": (
        """
        {%- for m in messages %}<zap|go>{{ m.role }}\n
        {%- set said = text(m.content).replace('/no_think', '').replace('/quiet', '') %}
        {{- said.split('<think>')[0] ~ said.split('</think>')[-1] if '</think>' in said else said }}
        {{- '⟦stop⟧' }}{% endfor %}""",
        ["<zap|go>", "⟦stop⟧"],
        ["<think>", "</think>"],
    ),
}


def build_target(name, directory):
    template, special, unflagged = MODELS[name]
    tokenizer = build_tokenizer(_TEXT + template, special, unflagged)
    tokenizer.save_pretrained(directory)
    return ConformanceTarget(name, tokenizer, directory, listed=False)
