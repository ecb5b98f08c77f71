"""Audit a model's files: transformers renders the template, in Jinja's sandbox, and encodes it."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, meta, nodes
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import _compile_jinja_template

from ..core.errors import ChatError, ModelError
from ..guard import Guard
from ..models.readers import files, hub
from ..models.selection import can_be_control_token, is_plain_text, select_control_tokens
from ..models.templates import go
from ..models.vocabulary import Vocabulary
from .report import AuditResult, Case, Omission, build_example
from .scenarios import Json
from .target import AuditTarget, Prompt
from .trial import Trial, iter_baselines

MODES = ("escape", "scrub", "redact", "reversible")
RENDER_TIMEOUT_SECONDS = 10
_REQUIRED_VARIABLES = {"functions": "[]", "datetime": "today"}  # FireFunction's template needs them


class LocalTarget(AuditTarget):
    """A transformers tokenizer with a chat template.

    `control_tokens` are the added tokens to count, by default all. `markers` are counted too, but
    have no id, like Llama 2's `[INST]`.
    """

    def __init__(
        self,
        tokenizer: Any,
        control_tokens: Iterable[str] | None = None,
        markup: Iterable[str] = (),
        markers: Iterable[str] = (),
    ) -> None:
        self.tokenizer = tokenizer
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        vocabulary = tokenizer.get_vocab()
        # Any character outside the vocabulary gives the unknown token, so that is no forgery.
        self._spellings = {
            vocabulary[spelling]: spelling
            for spelling in (added if control_tokens is None else control_tokens)
            if spelling in vocabulary and spelling != tokenizer.unk_token
        }
        self._markers = [text for text in markers if text not in self._spellings.values()]
        self.render_count = 0
        super().__init__([*self._spellings.values(), *self._markers], markup)

    def render_prompt(self, request: Json) -> Prompt | None:
        self.render_count += 1
        try:
            text = self.tokenizer.apply_chat_template(
                **build_template_arguments(request), tokenize=False
            )
        except Exception:  # a template can fail in any way that Python can
            return None
        backend = self.tokenizer.backend_tokenizer
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=False)
        markers = Counter({marker: text.count(marker) for marker in self._markers})
        return Prompt(text, self.count_control_tokens(encoding.ids) + markers)

    def count_control_tokens(self, ids: Iterable[int]) -> Counter[str]:
        return Counter(self._spellings[n] for n in ids if n in self._spellings)

    @cached_property
    def _syntax_trees(self) -> list[nodes.Template]:
        sources = self.tokenizer.chat_template  # a dict if there are several: "default", "tool_use"
        sources = sources.values() if isinstance(sources, dict) else [sources]
        try:
            return [_compile_jinja_template(text).environment.parse(text) for text in sources]
        except (TemplateError, RecursionError) as error:
            raise ModelError(f"Jinja cannot read the chat template: {error}") from None

    def _find_nodes(self, *kinds: type[nodes.Node]) -> list[Any]:
        return [node for tree in self._syntax_trees for node in tree.find_all(kinds)]

    @cached_property
    def variables(self) -> Sequence[str]:
        names = set().union(*map(meta.find_undeclared_variables, self._syntax_trees))
        names -= {"messages", "tools", "documents"}
        return sorted(name for name in names if not name.endswith("_token"))[:300]

    @cached_property
    def fields(self) -> Sequence[str]:
        names = {node.attr for node in self._find_nodes(nodes.Getattr)}
        names |= {str(node.value) for node in self._find_nodes(nodes.Const)}
        return sorted(name for name in names if re.fullmatch("[a-z_]{2,30}", name))[:300]

    @cached_property
    def stripped_strings(self) -> Sequence[str]:
        """Uses Jinja's parser, so that a bug in our template reader cannot hide a string."""
        strings = [
            call.args[0].value
            for call in self._find_nodes(nodes.Call, nodes.Filter)
            if getattr(call, "name", getattr(call.node, "attr", "")) in ("replace", "split")
            and call.args
            and isinstance(call.args[0], nodes.Const)
            and all(getattr(argument, "value", "") in ("", 1) for argument in call.args[1:])
        ]
        return [text for text in dict.fromkeys(strings) if isinstance(text, str) and len(text) > 2]


def build_template_arguments(request: Json) -> dict[str, Any]:
    """Return the keyword arguments that a server passes to `apply_chat_template` for `request`."""
    return {
        "conversation": request["messages"],
        "tools": request.get("tools"),
        "documents": request.get("documents"),
        "add_generation_prompt": request["messages"][-1]["role"] != "assistant",
        **_REQUIRED_VARIABLES,
        **request.get("chat_template_kwargs", {}),
    }


def build_tokenizer(
    template: str | None, special: Iterable[str] = (), unflagged: Iterable[str] = (), **named: str
) -> Any:
    """Return a byte-level tokenizer whose added tokens are `special` and `unflagged`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(spelling, normalized=False) for spelling in unflagged])
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend, chat_template=template, **named
    )


def audit_files(source: str, template: str | None = None) -> AuditResult:
    """Run every attack on the model at `source`, unguarded and behind its guard in each mode."""
    path = hub.download_tokenizer_files(source) if hub.is_hub_id(source) else source
    guard = Guard.from_model([path, template] if template else path)
    target, oracle = _load_target(path, template)
    result = AuditResult(source, oracle)
    _run_with_watchdog(target, lambda: _run_attacks(target, guard, result))
    return result


def _load_target(path: str, template: str | None) -> tuple[LocalTarget, str]:
    """Return the target for the model at `path`, and a description of its oracle."""
    vocabulary = files.read_vocabulary(path)
    if template:
        vocabulary.templates = files.read_vocabulary(template).templates
    if not vocabulary.templates:
        raise ModelError(
            f"{template or path!r} has no chat template; give one with --template FILE"
        )
    if go.is_go_template(vocabulary.templates[0]):
        raise ModelError("only Ollama can render a Go template; audit its URL instead")
    tokenizer, oracle = _load_tokenizer(Path(path).expanduser(), vocabulary)
    if template or not tokenizer.chat_template:
        tokenizer.chat_template = vocabulary.templates[0]
    model = select_control_tokens(vocabulary)
    # A flagged word, such as ChatGLM3's `eop`, is tried although the guard ignores it.
    scan = Guard(_model=model).scan
    control_tokens = [
        spelling
        for spelling, special in vocabulary.added_tokens.items()
        if (special and (can_be_control_token(spelling) or spelling.isalpha()))
        or not scan(spelling).clean
    ]
    markup = [token.text for token in model.tokens if token.kind in ("reasoning", "media")]
    markers = [text for text, reason in model.reasons.items() if is_plain_text(reason)]
    return LocalTarget(tokenizer, control_tokens, markup, markers), oracle


def _load_tokenizer(path: Path, vocabulary: Vocabulary) -> tuple[Any, str]:
    """Return the tokenizer at `path` or a substitute, and a description of the oracle."""
    directory = path.parent if any(map(path.match, files.TOKENIZER_FILES)) else path
    if (directory / "tokenizer.json").is_file():
        try:
            # Not AutoTokenizer, which may try to run the model's own code.
            return PreTrainedTokenizerFast.from_pretrained(directory), "its template and tokenizer"
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise ModelError(f"transformers cannot load {str(directory)!r}: {error}") from None
    # llama.cpp and SentencePiece find an added token by its spelling, as this substitute does.
    # Templates need `bos_token` and `eos_token`, which a standalone template file does not define.
    named = {"bos_token": "<s>", "eos_token": "</s>"} | vocabulary.named_tokens
    named = {name: named[name] for name in ("bos_token", "eos_token", "unk_token") if name in named}
    tokenizer = build_tokenizer(None, unflagged=filter(None, vocabulary.added_tokens), **named)
    return tokenizer, "its template and its list of tokens"


def _run_attacks(target: AuditTarget, guard: Guard, result: AuditResult) -> None:
    for baseline in iter_baselines(target):
        for attack in baseline.iter_attacks():
            trial = Trial(baseline, attack)
            forged = trial.is_forged()
            guarded = forged and any(_can_bypass_guard(trial, guard, mode) for mode in MODES)
            result.cases.append(
                Case(baseline.get_field(attack), attack.token, attack.name, forged, guarded)
            )
            if forged and not result.example:
                result.example = build_example(trial)
    if not result.cases:
        reason = "the template prints none of our requests, or has no control token"
        result.omissions.append(Omission("every field", reason))


def _can_bypass_guard(trial: Trial, guard: Guard, mode: str) -> bool:
    try:
        return bool(trial.find_forged_tokens(guard.transform_chat(trial.request, mode).chat))
    except ChatError:
        return False


def _run_with_watchdog(target: LocalTarget, task: Callable[[], None]) -> None:
    """Run `task`, and raise `ModelError` if one render exceeds `RENDER_TIMEOUT_SECONDS`.

    Jinja's sandbox does not stop an infinite loop, so `task` runs in a daemon thread.
    """
    future: Future[None] = Future()

    def run_task() -> None:
        try:
            task()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_task, daemon=True).start()
    render_count = target.render_count
    while not wait([future], RENDER_TIMEOUT_SECONDS).done:
        if render_count == target.render_count:
            raise ModelError(
                f"the chat template takes over {RENDER_TIMEOUT_SECONDS} s for one request"
            )
        render_count = target.render_count
    future.result()
