"""Normalizers that delete or replace characters, with `tokenizers` itself as the oracle."""

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers
from tokenizers.normalizers import Replace

from special_token_guard import Guard
from special_token_guard.core.errors import ModelError

TOKENS = ("<|im_end|>", "<|début|>", "<|a▁b▁c|>")


def build_tokenizer(*steps, normalized=True):
    tokenizer = Tokenizer(models.BPE({"?": 0}, [], unk_token="?"))
    tokenizer.normalizer = normalizers.Sequence(list(steps))
    tokenizer.add_special_tokens([AddedToken(text, normalized=normalized) for text in TOKENS])
    return tokenizer


@pytest.mark.parametrize(
    ("steps", "text"),
    [
        ([Replace("~", "")], "<|im~_end|>"),
        ([Replace("~", "")], "<" + "~" * 5000 + "|im_end|>"),
        ([Replace("_", "")], "<|i_mend|>"),
        ([Replace("xy", "")], "<xy|im_enxyd|>"),
        ([Replace("(", "<")], "(|im_end|>"),
        ([Replace("_", "-")], "<|im-end|>"),
        ([Replace("!", "~"), Replace("~", "")], "<|im!_end|>"),
        ([Replace("~", ""), Replace("(", "<")], "(~|im_end|>"),
        ([Replace("ab", "_"), Replace("_", "+")], "<|imabend|>"),
        ([normalizers.Lowercase(), Replace("x", "")], "<|IM_XEND|>"),
        ([normalizers.Lowercase(), Replace("x", "_")], "<|IMXEND|>"),
        ([normalizers.NFKC(), Replace("~", "")], "<|im\uff5e_end|>"),
        ([Replace(Regex("[~*]+"), "")], "<|im~*_end|>"),
        ([Replace(Regex(r"\s"), "")], "<|im_ e\n\u3000nd|>"),
        ([Replace(Regex(r"\(|\[\["), "<")], "[[|im_end|>"),
        ([Replace(Regex(r"\p{Mn}"), "")], "<|im_e\u0301nd|>"),
        ([Replace(" ", "▁")], "<|a b▁c|>"),
        ([Replace("\n", " "), Replace(" ", "▁")], "<|a\nb c|>"),
        ([normalizers.NFD(), normalizers.StripAccents()], "<|debut|>"),
        ([normalizers.NFD(), normalizers.StripAccents()], "<|im_énd|>"),
        ([normalizers.BertNormalizer()], "<|DEB\0UT|>"),
        ([normalizers.Nmt()], "<|im\x01_end|>"),
    ],
)
def test_text_that_normalizes_to_a_token_is_escaped(steps, text, tmp_path):
    tokenizer = build_tokenizer(*steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert any(tokenizer.encode(text).ids)
    for source in tokenizer, tmp_path:
        guard = Guard.from_model(source)
        assert not any(tokenizer.encode(guard.escape(text).text).ids)
        assert not any(tokenizer.encode(guard.scrub(text).text).ids)
        assert guard.scan("Is ~a < b (or x_y)? Ask at the end!").clean


@pytest.mark.parametrize(
    ("pattern", "content"), [("[^ -~]", ""), (r"\(.*?\)", ""), ("_+", "_"), (r"\s+", "▁")]
)
def test_a_rule_that_cannot_be_followed_is_refused_by_name(pattern, content):
    with pytest.raises(ModelError, match="normalizer's rule") as error:
        Guard.from_model(build_tokenizer(Replace(Regex(pattern), content)))
    assert ascii(pattern) in str(error.value)
    assert Guard.from_model(build_tokenizer(Replace(Regex(pattern), content), normalized=False))


@pytest.mark.parametrize(("pattern", "content"), [(r"\d+", "0"), (r"^\s+", ""), (" +$", "")])
def test_a_rule_that_forms_no_token_adds_none(pattern, content):
    guard = Guard.from_model(build_tokenizer(Replace(Regex(pattern), content)))
    assert {token.text for token in guard.tokens} == set(TOKENS)
