"""Decide whether to pass, rewrite or refuse one decoded request. No I/O."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..chat import Edit, RequestCleaner, RowEdits, apply_edits, rules
from ..chat.markup.channels import remove_frames
from ..chat.paths import RowTree
from ..core.errors import ChatError
from ..core.json_tree import Path, replace_members
from ..core.matching.matcher import Matcher
from ..core.results import Finding
from ..guard import Guard
from ..options import GUARD_OPTIONS, MIDDLEWARE_OPTIONS, POLICY_OPTIONS, validate_options
from .config import Limits, PolicyConfig, build_guard
from .errors import RequestError
from .logging import MAX_LOCATIONS, Event
from .request import conversation, reasoning
from .request.escapes import Escapes, allocate_escapes
from .request.fields import find_data
from .request.inputs import find_framed_inputs, find_ordinary_texts
from .request.raw_prompts import (
    ENCODED_PROMPT_KEYS,
    find_pooling_ids,
    find_raw_texts,
    has_chat_template,
    is_encoded_prompt,
)
from .response.restoration import ResponseEditor
from .routes import find_route, is_exact_route

_RAW_OPTION_NAMES = "--raw-prompts, STG_RAW_PROMPTS or raw_prompts="
_WATCHED_KEYS = ENCODED_PROMPT_KEYS | {reasoning.PACKED_KEY}
_TOKEN_OPTIONS = ("guard", "model", "families", "heuristic")
_LEAKED_KINDS = {"header", "turn", "boundary", "reserved"}


class PolicyResult(NamedTuple):
    request: Any  # the caller's own object, unless `changed`
    changed: bool = False
    event: Event | None = None
    escapes: Escapes = Escapes()


class Policy:
    """A guard with a mode, trusted roles and a rule for raw prompts."""

    def __init__(self, **options: Any) -> None:
        options = validate_options(options, (*POLICY_OPTIONS, *GUARD_OPTIONS))
        self._config = config = PolicyConfig.pop_from(options)
        self.guard = build_guard(**options)
        # Whether the fallback for an unknown model has the heuristic: no option names the tokens.
        self.adds_heuristic = all(options.get(name) is None for name in _TOKEN_OPTIONS)
        self.server_type = ""  # the upstream's type, such as "ollama", or "" if unknown
        self._model_policy: Policy | None = None  # with only the served model's tokens
        self.mode = config.mode
        self.restores_responses = config.mode == "reversible"
        self.scrubs_responses = config.scrub_replies
        self.quotes = config.quote and config.mode != "report"
        self.text_mode = "escape" if config.mode in ("reject", "report") else config.mode

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties from copies and pickles, since they depend on `guard`."""
        cached_names = "_cleaner", "_leak_matcher"
        return {name: value for name, value in vars(self).items() if name not in cached_names}

    def copy_for_model(
        self, guard: Guard, server_type: str, model_guard: Guard | None = None
    ) -> Policy:
        """Return a policy with the same options, a model's `guard` and its `server_type`.

        `model_guard` has only the model's own tokens. It is None unless all of those are known.
        """
        policy = copy.copy(self)
        policy.guard, policy.server_type = guard, server_type
        policy._model_policy = (
            self.copy_for_model(model_guard, server_type) if model_guard else None
        )
        return policy

    def narrow_to_model(self, request: Any, route: str) -> Policy:
        """Return the policy for `request`, which must name the model that this one was built for.

        An edit to an embedding's input or a raw prompt changes the result for good, and refusing
        one fails the request. So there, other models' tokens are ordinary text.
        """
        if has_chat_template(request, find_route(route), self.server_type):
            return self
        return self._model_policy or self

    def warm_up(self) -> Policy:
        """Compile the lazily built patterns now, so that the first request is not delayed."""
        sample = "".join(token.text for token in self.guard.tokens[:200]) + "<[\\ é" * 500
        self._find_edits({"messages": [{"role": "user", "content": sample}]})
        self.guard.matcher.find_candidates_in_utf8(b"")  # Hyperscan's, with the `fast` extra
        if self.scrubs_responses:
            self._leak_matcher.search(sample)
            self._leak_matcher.find_candidates_in_utf8(b"")
        return self

    def apply(
        self, request: Any, route: str = "", is_exact: bool | None = None, is_stored: bool = False
    ) -> PolicyResult:
        """Check `request`, which was sent to the URL path `route`, or raise `RequestError`.

        `is_exact` is the result of `is_exact_route`. By default it is that of a POST to `route`.
        `is_stored` says that a later request fetches the response, as for a line of a batch.
        """
        if is_exact is None:
            is_exact = is_exact_route("POST", route)
        try:
            return self._check_request(request, route, is_exact, is_stored)
        except RequestError as error:
            if self.mode != "report":
                raise
            # The row traversal raises only for unreadable input, which even `report` refuses.
            try:
                finding_count = self.guard.rows().scan(request).count
            except ChatError:
                raise error from None
            event = error.event._replace(action="would refuse", findings=finding_count)
            return PolicyResult(request, event=event)

    def apply_and_log(self, request: Any, route: str) -> PolicyResult:
        """Call `apply`, and log its event or its refusal."""
        try:
            result = self.apply(request, route)
        except RequestError as error:
            error.event.log(route)
            raise
        if result.event:
            result.event.log(route)
        return result

    def make_response_editor(self, escapes: Escapes, route: str = "") -> ResponseEditor | None:
        """Return an editor that restores `escapes`, or None if the response needs no edit.

        `escapes` is the default `Escapes()` if the request to the URL path `route` had no body.
        """
        known_route = find_route(route)
        if known_route.stores_history and self.restores_responses and escapes == Escapes():
            escapes = Escapes(has_stored_history=True)
        may_restore = escapes.originals or escapes.has_stored_history
        # A client may send a rendered prompt on, so restoring it would forge the escaped turn.
        if known_route.returns_prompt or not (may_restore or self.scrubs_responses):
            return None
        trusted_roles = map(rules.canonicalize_role, self._config.trusted_roles)
        return ResponseEditor(
            escapes,
            self.guard.matcher,
            leak_matcher=self._leak_matcher if self.scrubs_responses else None,
            is_assistant_trusted="assistant" in trusted_roles,
            preserves_signatures=self._preserves_signatures,
            is_file_download=known_route.returns_batch,
        )

    @cached_property
    def _cleaner(self) -> RequestCleaner:
        return RequestCleaner(
            self.guard.matcher, self._config.trusted_roles, _WATCHED_KEYS, _is_watched
        )

    @cached_property
    def _leak_matcher(self) -> Matcher:
        return Matcher(token for token in self.guard.tokens if token.kind in _LEAKED_KINDS)

    @property
    def _preserves_signatures(self) -> bool:
        """Whether the upstream may verify signed reasoning. Known local servers do not."""
        return not self.server_type

    def _check_request(
        self, request: Any, route: str, is_exact: bool, is_stored: bool
    ) -> PolicyResult:
        if not isinstance(request, dict | list):
            result = self._check_request([request], route, is_exact, is_stored)
            return result._replace(request=result.request[0])
        known_route = find_route(route)
        raw_prompts = find_raw_texts(request, known_route, self.server_type)
        exempt = find_data(request, known_route, self.server_type) if is_exact else {}
        allows_raw = self._config.raw_prompts == "allow"
        if allows_raw:
            exempt |= raw_prompts
        # For the chat traversal, exempt members are blanked and packed reasoning is unpacked.
        checked_request = replace_members(request, dict.fromkeys(exempt, ""))
        row_edits = self._find_edits(checked_request)
        framed = find_framed_inputs(request, known_route, row_edits.edits, self.guard)
        raw_prompts |= framed
        unchecked = framed if allows_raw else {}
        if is_exact:
            unchecked |= find_ordinary_texts(
                request, known_route, row_edits.edits, self.guard, self.server_type
            )
        if unchecked:
            exempt |= unchecked
            checked_request = replace_members(request, dict.fromkeys(exempt, ""))
            row_edits = self._find_edits(checked_request)
        encoded_prompts = [
            member.pointer
            for member in row_edits.watched
            if is_encoded_prompt(member.container, member.key)
        ] + find_pooling_ids(request, known_route, self.server_type)
        if encoded_prompts and not allows_raw:
            raise RequestError(
                "a prompt of token ids or embeddings cannot be checked; send text, or have the "
                f"operator set {_RAW_OPTION_NAMES} to 'allow'",
                "raw_prompt",
                paths=encoded_prompts[:MAX_LOCATIONS],
            )
        if blobs := reasoning.unpack_blobs(row_edits.watched):
            checked_request = replace_members(
                checked_request, {path: text for path, (_, text) in blobs.items()}
            )
            row_edits = self._find_edits(checked_request)
        findings = row_edits.findings
        event = Event.from_findings(self.mode, findings) if findings else None
        if findings:
            self._refuse_tokens(row_edits.edits, findings, raw_prompts, bool(framed))
        has_history = conversation.refers_to_stored_history(request, known_route)
        is_stateless = self.restores_responses and (
            is_stored or has_history or conversation.may_be_stored(request, known_route)
        )
        if self.mode == "report" or not (findings or self.quotes or is_stateless):
            return PolicyResult(request, event=event)
        rewritten, escapes = self._rewrite_request(checked_request, row_edits, is_stateless)
        if is_stateless and has_history:
            escapes = escapes._replace(has_stored_history=True)
        if rewritten is checked_request:
            return PolicyResult(request, escapes=escapes)
        repacked = reasoning.repack_blobs(rewritten, blobs)
        return PolicyResult(replace_members(rewritten, repacked | exempt), True, event, escapes)

    def _find_edits(self, request: Any) -> RowEdits:
        for row_edits in self._cleaner.clean_rows([request], self.text_mode, self.quotes):
            if error := row_edits.error:
                raise RequestError(error.reason, "unsafe_request", paths=[error.path]) from error
            return row_edits
        return RowEdits(0, RowTree.from_row(request), [])

    def _refuse_tokens(
        self,
        edits: Sequence[Edit],
        findings: Sequence[Finding],
        raw_prompts: dict[Path, Any],
        is_framed: bool,
    ) -> None:
        """Raise `RequestError` if `findings` are in a raw prompt, or the mode is `reject`."""
        if raw_prompts and self._config.raw_prompts == "refuse":
            depths = set(map(len, raw_prompts))
            raw_edits = (
                edit for edit in edits if any(edit.path[:depth] in raw_prompts for depth in depths)
            )
            if raw_findings := [finding for edit in raw_edits for finding in edit.findings]:
                cause = (
                    "an input starts or ends with a control token, which makes it a raw prompt; "
                    "send the text without that frame"
                    if is_framed
                    else "a raw prompt holds control tokens; use a chat endpoint"
                )
                raise RequestError(
                    f"{cause}, or have the operator set {_RAW_OPTION_NAMES} to 'allow' or 'escape'",
                    "raw_prompt",
                    findings=raw_findings,
                )
        if self.mode == "reject":
            message = f"the request holds {len(findings)} control token(s)"
            raise RequestError(message, "control_token", findings=findings)

    def _rewrite_request(
        self, request: Any, row_edits: RowEdits, is_stateless: bool
    ) -> tuple[Any, Escapes]:
        """Apply `row_edits`. Return the new request, and what restoring its response needs."""
        locations = (edit.location for edit in row_edits.edits)
        if (unframed := remove_frames(row_edits.tree, locations)) is not None:
            request, row_edits = unframed, self._find_edits(unframed)
        if self._preserves_signatures:
            stripped = reasoning.remove_broken_signatures(request, row_edits.edits)
            row_edits = row_edits if stripped is request else self._find_edits(stripped)
        edits, escapes = row_edits.edits, Escapes()
        expects_json = conversation.expects_json(request)
        if self.restores_responses:
            edits, escapes = allocate_escapes(row_edits, self.guard, expects_json, is_stateless)
        rewritten = apply_edits(
            row_edits.tree, self._cleaner.quote_edits(edits) if self.quotes else edits
        )
        return rewritten, Escapes(
            originals=escapes.originals,
            lookalikes=escapes.lookalikes,
            documents=conversation.list_documents(rewritten, row_edits.watched),
            expects_json=expects_json,
            prefill=conversation.get_prefill(rewritten),
            taught_tags=row_edits.taught_tags,
        )


def build_policy_and_limits(options: Mapping[str, Any]) -> tuple[Policy, Limits]:
    """Validate and split the `options` of the middleware, the proxy or `guard_client`."""
    validated = validate_options(options, (*MIDDLEWARE_OPTIONS, *GUARD_OPTIONS))
    limits = Limits.pop_from(validated)
    return Policy(**validated), limits


def _is_watched(container: Mapping[Any, Any], key: str) -> bool:
    return (
        is_encoded_prompt(container, key)
        or reasoning.is_packed(container, key)
        or rules.is_document(container, key)
    )
