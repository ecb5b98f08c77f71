"""Rules that vLLM and SGLang hide are found by probing, with real tokenizers as the oracle."""

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from models.remote.simulation import Simulation, discover_model, make_vllm_routes
from special_token_guard import Guard

END = "<|stop|>"


class Backend:
    """A tokenizer of single characters with `normalizer`, and a template with `edit_content`."""

    def __init__(self, normalizer=None, edit_content=str):
        self.edit_content = edit_content
        self.tokenizer = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
        self.tokenizer.decoder = decoders.Fuse()
        self.tokenizer.normalizer = normalizer
        self.tokenizer.add_tokens([AddedToken(text, normalized=True) for text in ("<|go|>", END)])

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def decode(self, ids):
        return self.tokenizer.decode(ids)

    def render(self, messages):
        return "".join(f"<|go|>{self.edit_content(m['content'])}{END}" for m in messages)

    def count_end_tokens(self, text):
        return self.encode(self.render([{"content": text}])).count(self.tokenizer.token_to_id(END))


def read_guard(backend):
    return Guard(_model=discover_model(Simulation(make_vllm_routes({"m": backend})).server)[2])


@pytest.mark.parametrize(
    ("options", "forgery"),
    [
        ({"normalizer": normalizers.Replace("~", "")}, "<|sto~~p|>"),
        ({"normalizer": normalizers.Replace("!", "|")}, "<|stop!>"),
        ({"edit_content": lambda text: text.replace("*", "")}, "<*|stop|>"),
        ({"edit_content": lambda text: text.replace("(", "<").replace(")", ">")}, "(|stop|)"),
        ({"edit_content": lambda text: text.replace("&lt;", "<").replace("&gt;", ">")}, END),
    ],
)
def test_a_hidden_rule_forms_no_token_from_escaped_text(options, forgery):
    backend = Backend(**options)
    assert backend.count_end_tokens(forgery) == 2
    assert backend.count_end_tokens(read_guard(backend).escape(forgery).text) == 1


def test_a_server_without_rules_has_only_its_tokens():
    model = read_guard(Backend()).model
    assert {token.text for token in model.tokens} == {"<|go|>", END}
    assert model.stripped_directives == ()
