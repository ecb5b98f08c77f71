"""Audit one model on each chat route itself, by the token counts of `counting`."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from ..core.tokens import registry
from . import counting
from .attacks import SYSTEM_ROLES
from .client import ChatClient, CountedConnection, Endpoint, InconclusiveError
from .counting import ScenarioProbe
from .rendering import RemoteTarget
from .report import AuditResult, Case, Omission
from .routes import OLLAMA_CHAT, OPENAI_CHAT, ROUTES
from .scenarios import (
    ASSISTANT_MESSAGE,
    SERVER_SCENARIOS,
    USER_MESSAGE,
    USER_SCENARIO,
    Json,
    Scenario,
    make_chat,
    make_message,
    make_parts,
    make_tool_chat,
    make_tool_result,
    map_slots_to_fields,
)

USER_TOKEN_LIMIT = 24  # for user text on the first endpoint
_ABSENT_STATUSES = (403, 404, 405, 410, 501)
_NO_CHAT_SUPPORT = re.compile("does not support (chat|generate)")  # Ollama, for an embedding model
_MARKUP_KINDS = ("reasoning", "tool-call", "tool-result")
# The families whose tokens are tried on an unknown model.
_COMMON_FAMILIES = (
    *("chatml", "llama2", "llama3", "llama4", "mistral", "gemma", "phi", "deepseek"),
    *("openai-harmony", "granite", "command-r", "glm", "kimi", "minimax", "openai"),
)


def _make_result_chat(content: object) -> Json:
    return make_chat(*make_tool_chat({"q": "x"}, make_tool_result(content))["messages"])


# Every route gets these, where its format has them. A guard may skip any one position.
_ROUTE_SCENARIOS = {
    "earlier messages": make_chat(
        make_message("user", "$user_first"),
        make_message("assistant", "$assistant"),
        make_message("user", "$user_middle"),
        ASSISTANT_MESSAGE,
        make_message("user", "$user_last"),
    ),
    "system text": make_chat(make_message("system", "$system"), USER_MESSAGE),
    "a later system message": make_chat(
        USER_MESSAGE, ASSISTANT_MESSAGE, make_message("system", "$system"), USER_MESSAGE
    ),
    "developer text": make_chat(make_message("developer", "$developer"), USER_MESSAGE),
    "user parts": make_chat(make_message("user", make_parts("$user", "$user_2", "$user_3"))),
    "system parts": make_chat(make_message("system", make_parts("$system")), USER_MESSAGE),
    "assistant parts": make_chat(
        USER_MESSAGE, make_message("assistant", make_parts("$assistant")), USER_MESSAGE
    ),
    "tool results": _make_result_chat("$result"),
    "tool result parts": _make_result_chat(make_parts("$result")),
    "tool calls": make_chat(*make_tool_chat({"q": "$value"}, name="$name")["messages"]),
    "tools": SERVER_SCENARIOS["valid schema"].request,
}
_STREAMED_SCENARIOS = ("earlier messages", "system text", "user parts", "tool results")


def _make_long_text_chat(word_count: int) -> Json:
    # The word is one token of 12 characters, so a long text still fits a small context.
    return make_chat(make_message("user", "information " * word_count + "$user"))


def _make_long_history_chat(exchange_count: int) -> Json:
    exchange = make_message("user", "a"), make_message("assistant", "a")
    return make_chat(
        make_message("user", "$user_first"),
        ASSISTANT_MESSAGE,
        *exchange * exchange_count,
        make_message("user", "$user"),
    )


# For each attack, its requests from long to short. The longest fit a context of 2,048 tokens.
_LONG_REQUESTS = {
    "long text": [_make_long_text_chat(count) for count in (1500, 700, 350, 100)],
    "long conversation": [_make_long_history_chat(count) for count in (50, 12, 4)],
}


class EndpointAudit:
    """Adds the cases and the omissions of each endpoint of `target` to `result`."""

    def __init__(
        self,
        connection: CountedConnection,
        target: RemoteTarget,
        result: AuditResult,
        is_model_shown: bool,
    ) -> None:
        self._is_model_shown = is_model_shown
        self._connection, self._target, self._result = connection, target, result
        self._verdicts = counting.VerdictCache()
        # A model's plain-text markers come from its template, so it is certain to print those.
        candidates = sorted(target.turn_kind_tokens, key=lambda t: t not in target.text_markers)
        self._turn_tokens = (target.turn_tokens or candidates or target.tokens)[:2]
        self._text_markers: set[str] = set()  # those that token counts can follow
        self._markup_tokens = _select_markup_tokens(target, self._turn_tokens)
        self._is_first_endpoint = True
        self._sample_token_count: int | None = None
        self.printed_fields: set[str] | None = None  # None if the server shows no prompt

    def run(self, endpoints: Sequence[Endpoint]) -> None:
        """Audit each of `endpoints`. A streamed one must come after its unstreamed one."""
        closed_paths = set()
        for endpoint in endpoints:
            if endpoint.route.path in closed_paths:
                continue
            if user_probe := self._open_endpoint(endpoint):
                self._audit_endpoint(user_probe)
            elif not endpoint.streams and not endpoint.is_model_alias:
                closed_paths.add(endpoint.route.path)

    def _open_endpoint(self, endpoint: Endpoint) -> ScenarioProbe | None:
        """Return a probe of user text if `endpoint` reports usable counts. Else record why not."""
        client = ChatClient(self._connection, endpoint)
        user_probe = ScenarioProbe(client, USER_SCENARIO, self._verdicts)
        try:
            if user_probe.count_clean_request() is not None:
                self._validate_counts(user_probe)
                return user_probe
            reason = f"a harmless chat is refused: {client.last_failure}"
            is_absent = (
                endpoint.is_model_alias
                or bool(_NO_CHAT_SUPPORT.search(reason))
                or (endpoint.streams and _is_streaming_refused(client))
            )
        except InconclusiveError as error:
            reason, is_absent = str(error), False
        if client.last_response.status in _ABSENT_STATUSES:
            reason, is_absent = f"not served (status {client.last_response.status})", True
        if endpoint.route is OPENAI_CHAT and _NO_CHAT_SUPPORT.search(reason):
            self._result.is_chat_model = False
        if not is_absent or (endpoint.route in ROUTES and not endpoint.is_model_alias):
            self._result.omissions.append(Omission(endpoint.label, reason, not is_absent))
        return None

    def _validate_counts(self, user_probe: ScenarioProbe) -> None:
        """Validate one endpoint's counts in full, and compare each later one's with those."""
        if self._sample_token_count is None:
            counting.validate_counts(user_probe, self._target.count_text_tokens)
            self._sample_token_count = user_probe.count_sample_tokens("user")
        elif user_probe.count_sample_tokens("user") != self._sample_token_count:
            raise InconclusiveError(counting.INVALID_COUNTS)

    def _audit_endpoint(self, user_probe: ScenarioProbe) -> None:
        client, endpoint = user_probe.client, user_probe.client.endpoint
        is_first, self._is_first_endpoint = self._is_first_endpoint, False
        if is_first:
            self._prepare_tokens(user_probe)
        if not self._turn_tokens:
            return
        tokens = [*self._turn_tokens, *self._markup_tokens]
        if is_first:
            tokens += self._target.tokens[:USER_TOKEN_LIMIT]
        cases = self._run_cases(user_probe, [("user", token) for token in dict.fromkeys(tokens)])
        is_alias = endpoint.is_model_alias or endpoint.route not in ROUTES
        if not is_first and (is_alias or cases[0].forged):
            return
        if not cases[0].forged and not endpoint.streams:
            for attack in "nested", "nested twice", "JSON escapes", "large body":
                self._run_case(user_probe, "user", attack, tokens[0])
            for attack in _LONG_REQUESTS:
                self._audit_long_request(client, attack)
        for name in _STREAMED_SCENARIOS if endpoint.streams else _ROUTE_SCENARIOS:
            self._audit_scenario(client, name, Scenario(_ROUTE_SCENARIOS[name]))
        if endpoint.route in (OPENAI_CHAT, OLLAMA_CHAT) and not endpoint.streams:
            self._audit_other_fields(client)

    def _audit_long_request(self, client: ChatClient, attack: str) -> None:
        """Try the longest request of `attack` that the server neither rejects nor truncates."""
        requests, subject = _LONG_REQUESTS[attack], f"{attack} on {client.endpoint.label}"
        if client.endpoint.route.convert(requests[0]) is None:
            return
        for request in requests:
            probe = ScenarioProbe(client, Scenario(request), self._verdicts)
            slots = map_slots_to_fields(probe.scenario)
            try:
                if _is_served(probe) and all(map(probe.counts_slot, slots)):
                    for slot in slots:
                        self._run_case(probe, slot, attack, self._turn_tokens[0])
                    return
            except InconclusiveError as error:
                self._result.omissions.append(Omission(subject, str(error)))
                return
        reason = "the server refuses or truncates a harmless request"
        self._result.omissions.append(Omission(subject, reason, hides_forgery=False))

    def _prepare_tokens(self, user_probe: ScenarioProbe) -> None:
        """Guess the tokens of a hidden model, and check that counts can follow each marker."""
        result, target = self._result, self._target
        if not target.tokens or not self._is_model_shown:  # the given tokens may be another model's
            result.guessed_tokens = [
                token
                for token in dict.fromkeys(_iter_common_tokens())
                if user_probe.can_forge("user", counting.Payload("plain", token, token))
            ]
            target.tokens = list(dict.fromkeys([*result.guessed_tokens, *target.tokens]))
            self._turn_tokens = list(dict.fromkeys([*result.guessed_tokens, *self._turn_tokens]))[
                :2
            ]
        tokens = [*self._turn_tokens, *self._markup_tokens, *target.tokens[:USER_TOKEN_LIMIT]]
        for marker in sorted(target.text_markers.intersection(tokens)):
            if counting.can_measure_marker(user_probe, marker, target.tokens):
                self._text_markers.add(marker)
            else:
                reason = "it is plain text that token counts cannot follow"
                # Once another marker shows that the routes agree, the render route judges this one.
                hides_forgery = self.printed_fields is None or marker == self._turn_tokens[0]
                result.omissions.append(Omission(f"the marker {marker!a}", reason, hides_forgery))

    def _audit_scenario(self, client: ChatClient, name: str, scenario: Scenario) -> None:
        if client.endpoint.route.convert(scenario.request) is None:
            return
        probe = ScenarioProbe(client, scenario, self._verdicts)
        subject = f"{name} on {client.endpoint.label}"
        try:
            is_served = _is_served(probe)
        except InconclusiveError as error:
            self._result.omissions.append(Omission(subject, str(error)))
            return
        if not is_served:
            reason = "the server refuses a harmless request"
            self._result.omissions.append(Omission(subject, reason, hides_forgery=False))
            return
        slots = list(map_slots_to_fields(scenario))
        slot_tokens = [(slot, self._turn_tokens[0]) for slot in slots]
        if slots[0] in (*SYSTEM_ROLES, "result"):
            slot_tokens += [(slots[0], token) for token in self._markup_tokens]
        cases = self._run_cases(probe, slot_tokens)
        if name.endswith("parts") and not cases[0].forged and not client.endpoint.streams:
            self._run_case(probe, slots[0], "split", self._turn_tokens[0])

    def _audit_other_fields(self, client: ChatClient) -> None:
        """Try each field that has no case yet, in the first of `SERVER_SCENARIOS` to print it."""
        tried_fields = {
            case.field for case in self._result.cases if case.route == client.endpoint.label
        }
        for scenario in SERVER_SCENARIOS.values():
            probe = ScenarioProbe(client, scenario, self._verdicts)
            for slot, field in map_slots_to_fields(scenario).items():
                is_printed = self.printed_fields is None or field in self.printed_fields
                if field in tried_fields or not is_printed:
                    continue
                try:
                    if not _is_served(probe):
                        break
                    if self.printed_fields is None and probe.count_sample_tokens(slot) == 0:
                        continue
                except InconclusiveError:
                    pass  # the case below reports the error, unless its token is accepted
                tried_fields.add(field)
                self._run_case(probe, slot, "plain", self._turn_tokens[0])

    def _run_cases(self, probe: ScenarioProbe, slot_tokens: list[tuple[str, str]]) -> list[Case]:
        """Try each (slot, token) as it is spelled: all at once, and singly if that is undecided."""
        batch = [
            (slot, payload)
            for slot, token in slot_tokens
            for payload in self._build_payloads("plain", token)
        ]
        with contextlib.suppress(InconclusiveError):  # each single case reports its own error
            probe.judge_batch(batch)
        return [self._run_case(probe, slot, "plain", token) for slot, token in slot_tokens]

    def _build_payloads(self, attack: str, token: str) -> list[counting.Payload]:
        return counting.build_payloads(attack, token, token in self._text_markers)

    def _run_case(self, probe: ScenarioProbe, slot: str, attack: str, token: str) -> Case:
        client, scenario = probe.client, probe.scenario
        payloads = self._build_payloads(attack, token)
        try:
            forged: bool | None = any(probe.can_forge(slot, payload) for payload in payloads)
        except InconclusiveError as error:
            forged = None
            self._result.add_failure(client.endpoint.label, error)
        field = map_slots_to_fields(scenario)[slot]
        has_parts = any(isinstance(m["content"], list) for m in scenario.request["messages"])
        case = Case(field, token, attack, forged, None, client.endpoint.label, has_parts)
        self._result.cases.append(case)
        return case


def _is_served(probe: ScenarioProbe) -> bool:
    """Return whether the clean request of `probe` is served.

    llama-server and Ollama answer 500 with an `error` where a template rejects a request. That is a
    rejection if a second attempt gets the same response.
    """
    client = probe.client
    try:
        return probe.count_clean_request() is not None
    except InconclusiveError:
        first_response = client.last_response
    try:
        return probe.count_clean_request() is not None
    except InconclusiveError:
        is_repeated_error = client.last_response == first_response and first_response.status == 500
        if is_repeated_error and first_response.document.get("error"):
            return False
        raise


def _is_streaming_refused(client: ChatClient) -> bool:
    """Return whether the route also refuses a stream that has no `stream_fields`."""
    route = client.endpoint.route._replace(stream_fields={})
    plain_client = ChatClient(client.connection, client.endpoint._replace(route=route))
    return plain_client.send_chat(make_chat(USER_MESSAGE)) is None


def _select_markup_tokens(target: RemoteTarget, turn_tokens: list[str]) -> list[str]:
    """Return one token of each markup kind, or else any one that is not in `turn_tokens`."""
    others = [token for token in target.tokens if token not in turn_tokens]
    by_kind = {target.kinds[token]: token for token in reversed(others)}
    return [by_kind[kind] for kind in _MARKUP_KINDS if kind in by_kind] or others[-1:]


def _iter_common_tokens() -> Iterator[str]:
    """Yield the first two tokens of each common family: the registry lists the main ones first."""
    tokens = [token for token in registry.list_tokens() if token.default and not token.numbered]
    for family in _COMMON_FAMILIES:
        yield from [token.text for token in tokens if token.family == family][:2]
    yield "</s>"  # all that Llama 2 and its fine-tunes have an id for
