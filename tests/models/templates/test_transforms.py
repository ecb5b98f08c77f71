"""Templates that change text before they print it, with Jinja itself as the oracle."""

import jinja2
import pytest

from special_token_guard import Guard
from special_token_guard.core.errors import ModelError
from support.model_files import write_model

TOKENS = ("<|im_end|>", "[FINISH]", "<Stop>")


def build_guard(directory, template, tokens=TOKENS):
    return Guard.from_model(write_model(directory, tokens, template=template))


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ content|lower }}", "<|IM_END|>"),
        ("{{ content.casefold() }}", "<|IM_END|>"),
        ("{{ content|trim|capitalize }}", "a<|IM_END|>"),
        ("{{ content.upper() }}", "[f\u0131nish]"),
        ("{{ content.title() }}", "<sTOP>"),
        ("{{ content.swapcase() }}", "<sTOP>"),
        ("{% set x = content|lower %}{{ x }}", "<|IM_END|>"),
        ("{% filter lower %}{{ content }}{% endfilter %}", "<|IM_END|>"),
        ("{{ [content]|map('lower')|join }}", "<|IM_END|>"),
        ("{{ content|replace('!', '|') }}", "<!im_end|>"),
        ("{{ content.replace('(', '<').replace(')', '>') }}", "(|im_end|)"),
        ("{{ content|replace('a', 'b')|replace('b', '_') }}", "<|imaend|>"),
        ("{{ content|replace('@', 'x<|') }}", "@im_end|>"),
        ("{{ content|replace('HALT', ' <|im_end|> ') }}", "HALT"),
        ("{{ content|lower|replace('x', '_') }}", "<|IMXEND|>"),
        ("{{ content|replace('&lt;', '<')|replace('&gt;', '>') }}", "&lt;|im_end|&gt;"),
        ("{{ content.split(' ')|join('_') }}", "<|im end|>"),
        ("{{ ''.join(content.split()) }}", "<|im_ e\nnd|>"),
    ],
)
def test_text_that_the_template_turns_into_a_token_is_escaped(template, text, tmp_path):
    def prints_token(content):
        prompt = jinja2.Template(template).render(content=content)
        return any(token in prompt for token in TOKENS)

    guard = build_guard(tmp_path, template)
    assert prints_token(text) and not prints_token(guard.escape(text).text)
    assert guard.scan("Is a < b (or B)? Ask at the end!").clean


@pytest.mark.parametrize(
    "template",
    [
        "{{ m['role']|lower }}{{ m.role.capitalize() }}{{ m.role|replace('x', '_') }}",
        "{% if 'a' in content|lower %}{% endif %}{{ 'a' if content|lower == 'b' }}",
        "{% set mode = mode|lower %}{% set is_fast = mode == 'fast' %}",
        "{% set level = x if x in ['low', 'high'] else 'max' %}{{ level|capitalize }}",
        "{{ 'use x|lower' }}",
        "{{ content|upper }}",  # the token has lower-case letters
    ],
)
def test_a_transform_that_forms_no_token_adds_no_finding(template, tmp_path):
    assert build_guard(tmp_path, template, TOKENS[:1]).scan("<|IM_END|> <|imxend|>").clean


def test_a_template_that_undoes_escaping_of_a_short_token_is_refused(tmp_path):
    with pytest.raises(ModelError, match="decodes HTML entities"):
        build_guard(tmp_path, "{{ content|replace('&lt;', '<') }}", ["<s>"])


def test_too_many_preimages_are_refused(tmp_path):
    with pytest.raises(ModelError, match="turn over 20,000 texts"):
        build_guard(tmp_path, "{{ content|replace('a', 'b') }}", [f"<{'b' * 40}>"])
