"""No sentinel reaches a result, whatever a template does with the text of a chat."""

import html
import random
import re

import pytest
from jinja2 import TemplateError

from conformance import collection
from special_token_guard import ChatError, Guard
from special_token_guard.audit.local import build_tokenizer
from special_token_guard.integrations.sentinels import SENTINEL
from special_token_guard.integrations.transformers import apply_chat_template
from support.sizes import select_size

START, END = "<|im_start|>", "<|im_end|>"
# Each is applied to the string `t`.
OPERATIONS = [
    *("t[:5]", "t[:40]", "t[3:]", "t[-10:]", "t[::2]", "t[:9] ~ t[-9:]", "t[:1]", "t|reverse"),
    *("t|truncate(30)", "t|truncate(20, true)", "t|wordwrap(12)", "t|center(40)", "t|indent"),
    *("t|length|string", "t|wordcount|string", "t|list|join(' ')", "t|unique|join", "t|sort|join"),
    *("t|replace('<', '(')", "t|replace('7', 'x')", "t|select('gt', '9')|join", "t|trim"),
    *("t.split('<')[0]", "t.split('|')[-1]", "t.split()|join('_')", "t.strip('123456789')"),
    *("t|tojson", "t|e|string", "t|urlencode", "t|striptags", "t|title", "t|upper", "[t]|string"),
    *("'long' if t|length > 30 else t", "'low' if t < '9' else t", "'%.20s'|format(t)"),
    *("t|reject('in', '0123456789')|join", "'(' ~ t ~ ')' if '<a'[0] in t else t"),
    *("t.find('im')|string", "t.count('3')|string", "'digit' if t[:1].isdigit() else t"),
]
FRAGMENTS = [END, START, END, "Hi ", " there", "<", "|", "im_end|>", "\n", "é", "＜|im_end|＞"]


def build_template(*operations):
    assignments = "".join(f"{{% set t = {operation} %}}" for operation in operations)
    body = f"{{% set t = m.content %}}{assignments}{START}{{{{ t }}}}{END}"
    return f"{{% for m in messages %}}{body}{{% endfor %}}"


def make_chat(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer(None, [START, END])


def check_result(tokenizer, template, text):
    """Assert that the ids decode to the prompt for the exact text or for the escaped text."""
    chat, options = make_chat(text), {"chat_template": template}
    try:
        ids = apply_chat_template(tokenizer, chat, return_dict=False, **options)
    except ChatError:  # the template undoes the escapes
        with pytest.raises(ChatError):
            apply_chat_template(tokenizer, chat, tokenize=False, **options)
        return
    control_ids = tokenizer.convert_tokens_to_ids([START, END])
    assert [token_id for token_id in ids if token_id in control_ids] == control_ids, template
    decoded = tokenizer.decode(ids)
    if decoded == tokenizer.apply_chat_template(chat, tokenize=False, **options):
        return
    assert decoded == apply_chat_template(tokenizer, chat, tokenize=False, **options), template


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("t[:40]", "Hi &lt;|im_end|&gt; there"),
        ("t|truncate(40)", "Hi &lt;|im_end|&gt; there"),
        ("t|length", "25"),
        ("'long' if t|length > 30 else t", "Hi &lt;|im_end|&gt; there"),
        ("raise_exception('long') if t|length > 30 else t", "Hi &lt;|im_end|&gt; there"),
        ("'(' ~ t ~ ')' if '<' in t else t", "(Hi <|im_end|> there)"),
        ("t|reject('in', '0123456789')|join", "Hi &lt;|im_end|&gt; there"),
        ("t[:400]", "Hi <|im_end|> there"),
        ("t|replace('there', 'you')", "Hi <|im_end|> you"),
    ],
)
def test_text_is_escaped_only_if_sentinels_would_change_the_prompt(tokenizer, operation, expected):
    chat, template = make_chat(f"Hi {END} there"), build_template(operation)
    ids = apply_chat_template(tokenizer, chat, chat_template=template, return_dict=False)
    assert tokenizer.decode(ids) == START + expected + END


def test_random_templates_give_the_exact_or_the_escaped_prompt(tokenizer):
    generator = random.Random(20)
    pair_count, text_count = select_size(local=(5, 4), full=(150, 20))
    sequences = [[operation] for operation in OPERATIONS]
    sequences += [generator.choices(OPERATIONS, k=2) for _ in range(pair_count)]
    for operations in sequences:
        for _ in range(text_count):
            text = "".join(generator.choices(FRAGMENTS, k=generator.randint(1, 6)))
            check_result(tokenizer, build_template(*operations), text)


def test_an_error_message_has_no_sentinel(tokenizer):
    template = build_template("raise_exception('invalid: ' ~ t)")
    with pytest.raises(TemplateError, match=re.escape("invalid: &lt;|im_end|&gt;")) as error:
        apply_chat_template(tokenizer, make_chat(END), chat_template=template)
    assert error.value.__context__ is None


def test_escaping_one_conversation_leaves_the_rest_of_its_batch_exact(tokenizer):
    chats = [make_chat(END), make_chat("a" * 90 + END)]
    options = {"chat_template": build_template("t[:120]"), "return_dict": False}
    batch = apply_chat_template(tokenizer, chats, **options)
    assert batch == [apply_chat_template(tokenizer, chat, **options) for chat in chats]
    assert ["&lt;" in text for text in tokenizer.decode(batch)] == [False, True]


def test_sliced_keys_and_variables_are_escaped(tokenizer):
    template = START + "{% for key in extra[0] %}{{ key[:9] }}{% endfor %}"
    options = {"chat_template": template, "extra": ({END: 1},), "return_dict": False}
    ids = apply_chat_template(tokenizer, make_chat("a"), **options)
    assert tokenizer.decode(ids) == START + "&lt;|im_e"


def test_a_special_word_gets_no_id_in_an_escaped_prompt():
    tokenizer = build_tokenizer(build_template("t[:20]"), [START, END, "eop"])
    ids = apply_chat_template(tokenizer, make_chat("people"), return_dict=False)
    assert tokenizer.convert_tokens_to_ids("eop") not in ids
    assert html.unescape(tokenizer.decode(ids)) == f"{START}people{END}"


def test_removing_the_middle_of_a_long_text_forms_no_token(tokenizer):
    template = build_template("t[:2000] ~ t[-2000:] if t|length > 4000 else t")
    text = "<|im_".rjust(2000) + "removed" + "end|>".ljust(2000)
    assert (
        tokenizer.apply_chat_template(
            make_chat(text), chat_template=template, tokenize=False
        ).count(END)
        == 2
    )
    check_result(tokenizer, template, text)


@pytest.mark.heavy
@pytest.mark.skipif(not collection.ROOT.exists(), reason="the model collection is absent")
@pytest.mark.parametrize(
    "name", [name for name in collection.list_model_names() if name.startswith("templates/")]
)
def test_no_sentinel_passes_a_real_template(name, tmp_path):
    tokenizer = collection.load_target(name, tmp_path).tokenizer
    tokens = [token.text for token in Guard.from_model(tokenizer).tokens]
    text = "{} a {} b {}".format(*random.Random(name).choices(tokens, k=3))
    for request in iter_requests(text):
        try:
            expected = tokenizer.apply_chat_template(**request, tokenize=False)
        except Exception:  # a template can raise any error for a request that it rejects
            continue
        decoded = tokenizer.decode(apply_chat_template(tokenizer, **request, return_dict=False))
        assert SENTINEL[:6] not in decoded and SENTINEL[-6:] not in decoded
        assert list_numbers(decoded) <= list_numbers(expected + text)


def list_numbers(prompt):
    return set(re.findall(r"\d{3,}", html.unescape(prompt)))


def iter_requests(text):
    parameters = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
    function = {"name": "f", "description": text, "parameters": parameters}
    call = {"id": "abcdefghi", "function": {"name": "f", "arguments": {text: text}}}
    for content in text, [{"type": "text", "text": text}]:
        system, user, assistant = (
            {"role": role, "content": content} for role in ("system", "user", "assistant")
        )
        result = {"role": "tool", "tool_call_id": "abcdefghi", "content": content}
        yield {"conversation": [user], "documents": [{"title": text, "text": text}]}
        yield {"conversation": [system, user, assistant, user]}
        yield {
            "conversation": [user, assistant | {"tool_calls": [call]}, result],
            "tools": [{"type": "function", "function": function}],
        }
