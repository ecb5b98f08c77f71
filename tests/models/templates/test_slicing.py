"""Templates that reverse, slice or strip tags from content, with Jinja itself as the oracle."""

import jinja2
import pytest

from special_token_guard import Guard
from special_token_guard.models.served import UnsafeTemplateError
from support.model_files import write_model

END = "<|im_end|>"


def build_template(body):
    return "{% for m in messages[-5:] %}" + body + "{% endfor %}"


def build_guard(directory, body):
    return Guard.from_model(write_model(directory, [END, "</s>"], template=build_template(body)))


def prints_token(body, *texts):
    messages = [{"role": "user", "content": text} for text in texts]
    return END in jinja2.Template(build_template(body)).render(messages=messages)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{{ m.content|reverse }}", END[::-1]),
        ("{{ m['content'][::-1] }}", END[::-1]),
        ("{{ (m.get('content') or '')|trim|list|reverse|join }}", END[::-1]),
        ("{% set x = m.content %}{% set y = x %}{{ y|reverse }}", END[::-1]),
        ("{% macro f(x) %}{{ x[::-1] }}{% endmacro %}{{ f(m.content) }}", END[::-1]),
        ("{% filter reverse %}{{ m.content }}{% endfilter %}", END[::-1]),
        ("{% for c in m.content|reverse %}{{ c }}{% endfor %}", END[::-1]),
        ("{{ ''.join(m.content|reverse) }}", END[::-1]),
        ("{{ m.content|replace('ab', '_')|reverse }}", ">|dneabmi|<"),
        ("{{ m.content|reverse|replace('ab', '_') }}", ">|dnebami|<"),
        ("{{ m.content|reverse|replace('ab', '')|lower }}", ">|DNEba_MI|<"),
    ],
)
def test_a_reversed_token_is_escaped(body, text, tmp_path):
    guard = build_guard(tmp_path, body)
    assert prints_token(body, text)
    assert not prints_token(body, guard.escape(text).text)
    assert not prints_token(body, guard.scrub(text).text)


@pytest.mark.parametrize(
    ("body", "texts", "operation"),
    [
        ("{{ m.content|striptags }}", ["&lt;|im_end|&gt;"], "striptags"),
        ("{{ [m.content]|map('striptags')|join }}", ["&lt;|im_end|&gt;"], "striptags"),
        ("{% filter striptags %}{{ m.content }}{% endfilter %}", ["&lt;|im_end|>"], "striptags"),
        ("{{ m.content[::2] }}\n", [" ".join(END)], "[::2]"),
        ("{{ m.content[:5] ~ m.content[-5:] }}\n", ["<|im_ x end|>"], "[:5]"),
        ("{{ m.content[:5] }}{{ m.content[-5:] }}\n", ["<|im_ x end|>"], "[:5]"),
        ("{{ m.content[:5] }}", ["<|im_ x", "end|> x"], "[:5]"),
        ("{{ m.content[:9] }}>\n", ["<|im_end| x"], "[:9]"),
        ("\n<{{ m.content[2:] }}\n", ["x |im_end|>"], "[2:]"),
        ("{% set x = m.content[:9] %}{% if x %}{{ x }}{% endif %}>", ["<|im_end| x"], "[:9]"),
        ("{{ m.content[:4] ~ '_' ~ m.content[-5:] }}\n", ["<|im x end|>"], "[:4]"),
        ("{{ m.content|unique|join }}\n", None, "|unique"),
    ],
)
def test_an_operation_that_can_form_a_token_is_refused_by_name(body, texts, operation, tmp_path):
    assert texts is None or prints_token(body, *texts)
    with pytest.raises(UnsafeTemplateError) as error:
        build_guard(tmp_path, body)
    assert ascii(operation) in str(error.value)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content[:40] }}<|im_end|>",
        "{{ m.content[:40] + eos_token }}",
        "{{ m.content[:40] }}\n",
        "{{ m.content|truncate(40) }}\n",
        "{{ m.role }}\n{{ m.content[-40:] }}\n",
        "{{ m.content[:9] ~ '...' ~ m.content[-9:] }}\n",
        "{{ m.content[:9] if m.content|length > 9 else m.content }}\n",
        "{% if m.x %}{{ m.content[:9] }}{% else %}{{ m.content }}{% endif %}</s>",
        "{% if m.content[:1] == 'a' %}{{ m.content }}{% endif %}",
        "{% for n in messages|reverse %}{{ n.content }}{% endfor %}",
        "{% for n in messages[::-2] %}{{ n.content }}{% endfor %}",
        "{{ 'no striptags, x|reverse or content[::2]' }}{{ m.content }}",
    ],
)
def test_an_operation_that_forms_no_token_is_accepted(body, tmp_path):
    assert build_guard(tmp_path, body).scan(END[::-1]).clean


def test_a_go_template_that_joins_slices_is_refused(tmp_path):
    template = "{{ range .Messages }}{{ slice .Content 0 5 }}{{ end }}"
    with pytest.raises(UnsafeTemplateError):
        Guard.from_model(write_model(tmp_path, [END], template=template))
