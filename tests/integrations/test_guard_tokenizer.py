"""`guard_tokenizer` returns a tokenizer that stays guarded when it is copied, changed or saved."""

import copy
import pickle

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer, WhisperFeatureExtractor, WhisperProcessor

from special_token_guard import OptionError
from special_token_guard.audit.local import build_tokenizer
from special_token_guard.integrations.transformers import apply_chat_template, guard_tokenizer

TEMPLATE = "{% for m in messages %}⟦go⟧{{ m.content }}{% endfor %}{{ suffix }}"
CHAT = [{"role": "user", "content": "a ⟦go⟧ ⟦new⟧"}]


@pytest.fixture
def bare():
    return build_tokenizer(TEMPLATE, ["⟦go⟧"])


@pytest.fixture
def guarded(bare):
    return guard_tokenizer(bare)


def count_token(tokenizer, token="⟦go⟧", **options):
    ids = tokenizer.apply_chat_template(CHAT, return_dict=False, **options)
    return ids.count(tokenizer.convert_tokens_to_ids(token))


def test_only_the_copy_is_guarded(bare, guarded):
    assert (count_token(bare), count_token(guarded)) == (2, 1)
    assert isinstance(guarded, type(bare))
    assert guarded.apply_chat_template(CHAT) == apply_chat_template(bare, CHAT)
    assert guarded.apply_chat_template(CHAT) == apply_chat_template(guarded, CHAT)
    assert guarded("a ⟦go⟧") == bare("a ⟦go⟧")


def test_a_rendered_prompt_is_safe_to_tokenize(guarded):
    ids = guarded.encode(guarded.apply_chat_template(CHAT, tokenize=False))
    assert ids.count(guarded.convert_tokens_to_ids("⟦go⟧")) == 1


def test_arguments_bind_as_in_transformers(bare, guarded):
    chat = [{"role": "user", "content": "a"}]
    arguments = chat, None, None, "{{ add_generation_prompt }}", True, False, False
    assert guarded.apply_chat_template(*arguments) == bare.apply_chat_template(*arguments) == "True"
    assert guarded.apply_chat_template(conversation=chat) == bare.apply_chat_template(chat)
    with pytest.raises(TypeError, match="multiple values"):
        guarded.apply_chat_template(chat, None, tools=None)
    with pytest.raises(TypeError, match="positional"):
        guarded.apply_chat_template(chat, *[None] * 50)


def test_keywords_of_a_call_cannot_disable_the_guard(guarded):
    options = {"trusted_roles": ["user"], "allow": ["⟦go⟧"], "sanitize_control_tokens": False}
    assert count_token(guarded, suffix="⟦go⟧", **options) == 1


def test_transformers_own_option_may_be_set_on_the_tokenizer(bare):
    bare.sanitize_control_tokens = True
    guarded = guard_tokenizer(bare)
    assert count_token(guarded) == 1
    assert guarded.decode(guarded.apply_chat_template(CHAT)["input_ids"]) == "⟦go⟧a ⟦go⟧ ⟦new⟧"


@pytest.mark.parametrize(
    "make_copy", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_copy_keeps_the_guard_and_has_its_own_settings(bare, make_copy):
    guarded = guard_tokenizer(bare, trusted_roles=["system"])
    clone = make_copy(guarded)
    clone.chat_template = TEMPLATE + "⟦go⟧"
    assert (count_token(guarded), count_token(clone)) == (1, 2)
    trusted_chat = [{"role": "system", "content": "⟦go⟧"}]
    assert clone.apply_chat_template(trusted_chat, tokenize=False) == "⟦go⟧" * 3


def test_guarding_again_replaces_the_options(bare):
    permissive = guard_tokenizer(bare, allow=["⟦go⟧"])
    assert (count_token(guard_tokenizer(permissive)), count_token(permissive)) == (1, 2)


def test_later_tokens_and_templates_are_guarded(bare, guarded):
    count_token(guarded)
    guarded.add_special_tokens({"extra_special_tokens": ["⟦new⟧"]})
    assert count_token(guarded, "⟦new⟧") == 0
    assert len(guarded) == len(bare) + 1
    guarded.chat_template = "[INST]{{ messages[0].content }}[/INST]"
    chat = [{"role": "user", "content": "[/INST]"}]
    assert guarded.apply_chat_template(chat, tokenize=False).count("[/INST]") == 1


def test_a_vocabulary_entry_that_becomes_special_is_guarded(guarded):
    chat = [{"role": "user", "content": "§"}]
    guarded.apply_chat_template(chat)
    token_count = len(guarded)
    guarded.add_tokens(["§"], special_tokens=True)
    assert len(guarded) == token_count
    assert "§" not in guarded.apply_chat_template(chat, tokenize=False)


def test_saved_files_are_those_of_the_bare_tokenizer(bare, guarded, tmp_path):
    count_token(guarded)
    contents = []
    for name, tokenizer in ("bare", bare), ("guarded", guarded):
        tokenizer.save_pretrained(tmp_path / name)
        contents.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert contents[0] == contents[1]
    assert count_token(AutoTokenizer.from_pretrained(tmp_path / "guarded")) == 2


def test_a_python_tokenizer_gets_escapes():
    guarded = pickle.loads(pickle.dumps(guard_tokenizer(ByT5Tokenizer())))
    guarded.chat_template = "{{ messages[0].content }}</s>"
    ids = guarded.apply_chat_template([{"role": "user", "content": "</s>"}], return_dict=False)
    assert guarded.decode(ids) == "&lt;/s&gt;</s>"


def test_a_processor_and_its_tokenizer_are_guarded(bare):
    processor = WhisperProcessor(WhisperFeatureExtractor(), bare)
    guarded = pickle.loads(pickle.dumps(guard_tokenizer(processor)))
    chat = [{"role": "user", "content": [{"type": "text", "text": "⟦go⟧"}]}]
    template = "⟦go⟧{{ messages[0].content[0].text }}"  # a processor's second parameter
    assert processor.apply_chat_template(chat, template).count("⟦go⟧") == 2
    assert guarded.apply_chat_template(chat, template).count("⟦go⟧") == 1
    assert (count_token(processor.tokenizer), count_token(guarded.tokenizer)) == (2, 1)
    assert guarded.to_dict() == processor.to_dict()


def test_invalid_arguments_are_refused(bare):
    for value in "gpt2", bare.backend_tokenizer, type(bare):
        with pytest.raises(OptionError, match="must be a tokenizer or a processor"):
            guard_tokenizer(value)
    with pytest.raises(OptionError, match="allow must be a list of strings"):
        guard_tokenizer(bare, allow=[1])
