"""Restoration with history on the server, of edited escapes, and in less common APIs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from special_token_guard import scan
from special_token_guard.policy.check import EventTotal, clean_batch_lines
from special_token_guard.policy.policy import Policy
from special_token_guard.policy.request.escapes import Escapes
from special_token_guard.policy.response.restoration import TextKind
from support import echo_model
from support.servers import FILE, make_chat, send_request

END, ESCAPED = "<|im_end|>", "&lt;|im_end|&gt;"
CALL = '<tool_call>\n{"name": "f"}\n</tool_call>'
POLICY = Policy()


def edit_document(response, request=None, **options):
    document = "application/json", [json.dumps(response).encode()]
    return json.loads(send_request(request or make_chat(), response=document, **options).body)


def edit_events(events, request=None, **options):
    stream = "text/event-stream", echo_model.encode_events(events)
    body = send_request(request or make_chat(), response=stream, **options).body
    return [json.loads(record.partition(b"data: ")[2]) for record in body.split(b"\n\n")[:-1]]


def store_item(**item):
    """Return the text that the server stores for one input item."""
    stored = POLICY.apply({"model": "m", "input": [item]}, "/v1/responses").request["input"][0]
    return stored.get("output", stored.get("content"))


def make_later_editor(**reference):
    """Return the editor of a later request, in a process that did not see the earlier ones."""
    policy, request = Policy(), {"model": "m", "input": "Go on."} | reference
    result = policy.apply(request, "/v1/responses")
    assert result.request is request
    return policy.make_response_editor(result.escapes, "/v1/responses")


LATER_EDITOR = make_later_editor(previous_response_id="r1")
FRAGMENTS = [
    *(FILE, END, "<s>", "<think>", "[INST]", "\\u003cs>", "<｜User｜>", "<|im_", '"', "\n", "é"),
    *("&lt;s&gt;", "&lt;think&gt;", ESCAPED, "&#0060;", "&#0038;", "&#0027;", "&", "lt;", "&lt;"),
]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.booleans())
def test_text_that_the_server_stored_is_restored_by_any_process(text, is_result):
    item = {"type": "function_call_output", "output": text}
    stored = store_item(**(item if is_result else {"role": "user", "content": text}))
    assert scan(stored).clean
    arguments = LATER_EDITOR.edit_text(echo_model.dump_json([stored]), TextKind.ARGUMENTS)
    assert json.loads(arguments) == [text]


@pytest.mark.parametrize(
    "reference",
    [
        {"conversation": "c1"},
        {"conversation": {"id": "c1"}},
        {"input": [{"type": "item_reference", "id": "m1"}]},
    ],
)
def test_every_reference_to_stored_history_restores(reference):
    assert make_later_editor(**reference).edit_text(ESCAPED, TextKind.TURN) == END


def test_stored_markup_is_restored_at_the_top_level_only_if_it_was_taught():
    taught = store_item(role="user", content=CALL)
    assert LATER_EDITOR.edit_text(taught, TextKind.TURN) == CALL
    result = store_item(type="function_call_output", output=CALL)
    assert LATER_EDITOR.edit_text(result, TextKind.TURN) == result != CALL


def test_the_models_own_html_is_unchanged_with_stored_history():
    text = "&lt;s&gt;old&lt;/s&gt; &lt;div&gt; &#39; &#0027;"
    assert LATER_EDITOR.edit_text(text, TextKind.TURN) == text
    assert make_later_editor() is None
    assert Policy(mode="escape").make_response_editor(Escapes(), "/v1/responses/r1") is None


@pytest.mark.parametrize("path", ["/v1/responses/r1/input_items", "/v1/conversations/c1/items"])
def test_stored_items_are_restored_when_they_are_listed(path):
    def make_list(text):
        return {"object": "list", "data": [{"type": "function_call_output", "output": text}]}

    stored = make_list(store_item(type="function_call_output", output=CALL + FILE))
    document = "application/json", [json.dumps(stored).encode()]
    exchange = send_request(b"", path, response=document, scope={"method": "GET"})
    assert json.loads(exchange.body) == make_list(CALL + FILE)


@pytest.mark.parametrize(
    ("text", "options", "written", "expected"),
    [
        ("<|v1|>", {"heuristic": True}, "&lt;|v2|&gt;", "<|v2|>"),
        (END, {}, "&lt;|im_start|&gt; &lt;|my_end|&gt;", "<|im_start|> <|my_end|>"),
        ("a <s>", {}, "&lt;/s&gt;", "</s>"),
        ("<q1>", {"tokens": ["<q1>", "<q2>"]}, "&#0060;q2&#0062;", "<q2>"),
        (f"{END} &lt;|v2|&gt;", {}, "&lt;|v2|&gt;", "&lt;|v2|&gt;"),
        ("a <s>", {}, "&lt;|v2|&gt;", "&lt;|v2|&gt;"),
    ],
)
def test_an_escape_that_the_model_edits_is_restored(text, options, written, expected):
    response = edit_document(
        echo_model.build_openai_chat(written, False), make_chat(text), **options
    )
    message = response["choices"][0]["message"]
    assert message["content"] == expected
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"text": expected}


def get_gemini_parts(chunks):
    return [part for chunk in chunks for part in chunk["candidates"][0]["content"]["parts"]]


def test_gemini_is_restored_whole_streamed_and_as_an_array():
    text, request = f"a {ESCAPED} &l", {"contents": [{"parts": [{"text": END}]}]}
    whole = edit_document(echo_model.build_gemini_content(text, False), request)
    assert whole == echo_model.build_gemini_content(f"a {END} &l", False)
    events = [json.loads(event[5:]) for event in echo_model.build_gemini_content(text, True)]
    for chunks in edit_events(events, request), edit_document(events, request):
        *texts, call = get_gemini_parts(chunks)
        assert "".join(part["text"] for part in texts) == f"a {END} &l"
        assert call == get_gemini_parts([whole])[1]


def test_gemini_arguments_in_parts_and_grounding_offsets_are_restored():
    def make_chunk(part, **members):
        return {"candidates": [{"content": {"parts": [part]}, **members}]}

    def make_argument(value, will_continue):
        argument = {"jsonPath": "$.a", "stringValue": value, "willContinue": will_continue}
        return make_chunk({"functionCall": {"partialArgs": [argument]}})

    def make_grounded(text):
        segment = {"startIndex": text.encode().index(b"docs"), "text": text}
        grounding = {"groundingSupports": [{"segment": segment}]}
        return make_chunk({"text": text}, groundingMetadata=grounding, finishReason="STOP")

    events = edit_events([make_argument(ESCAPED[:5], True), make_argument(ESCAPED[5:], False)])
    assert events == [make_argument("", True), make_argument(END, False)]
    written, expected = make_grounded(f"é {ESCAPED} docs"), make_grounded(f"é {END} docs")
    assert edit_events([written]) == [edit_document(written)] == [expected]


@pytest.mark.parametrize(
    "make_response",
    [
        lambda text: {"answer": text, "done": 1, "sources": [{"snippet": text}]},
        lambda text: [{"generated_text": text}],
        lambda text: {"message": {"role": "assistant", "content": [{"text": text}]}},
        lambda text: [text],
        lambda text: text,
    ],
)
def test_a_response_of_an_unknown_shape_is_restored_and_not_scrubbed(make_response):
    assert edit_document(make_response(ESCAPED)) == make_response(END)
    assert edit_document(make_response(END), scrub_replies=True) == make_response(END)


@pytest.mark.parametrize(
    "make_event",
    [
        lambda text: {"token": text},
        lambda text: {"token": {"text": text}},
        lambda text: {
            "event_type": "step.delta",
            "index": 0,
            "delta": {"type": "text", "text": text},
        },
    ],
)
def test_a_stream_of_an_unknown_shape_is_restored_across_events(make_event):
    events = edit_events([make_event(ESCAPED[:6]), make_event(ESCAPED[6:] + " a &")])
    assert events == [make_event(""), make_event(f"{END} a "), make_event("&")]


@pytest.mark.parametrize("is_incremental", [False, True])
def test_sglang_streams_are_exact_in_both_modes(is_incremental):
    chunks, events = ["a", "a", "a&lt;|im", "_end|&gt;", "&"], []
    for count, chunk in enumerate(chunks, 1):
        meta_info = {"completion_tokens": count, "finish_reason": count == len(chunks) or None}
        text, ids = (chunk, [0]) if is_incremental else ("".join(chunks[:count]), [0] * count)
        events.append({"text": text, "output_ids": ids, "meta_info": meta_info})
    texts = [event["text"] for event in edit_events(events)]
    if not is_incremental:  # Clients print what each text adds to the previous one.
        texts = [text.removeprefix(last) for last, text in zip(["", *texts], texts, strict=False)]
    assert "".join(texts) == f"aaa{END}&"


def download_file(data, path="/v1/files/f1/content"):
    chunks = [data[start : start + 100] for start in range(0, len(data), 100)]
    response = "application/octet-stream", chunks
    return send_request(b"", path, response=response, scope={"method": "GET"}).body


def test_batch_results_are_restored_and_other_files_are_unchanged():
    def make_results(text):
        body = {"choices": [{"message": {"role": "assistant", "content": text}}]}
        return [{"id": "b", "custom_id": ESCAPED, "response": {"body": body}}] * 9

    line = {
        "custom_id": "a",
        "url": "/v1/chat/completions",
        "body": make_chat(f"&lt;s&gt;<s>{FILE}"),
    }
    (stored_line,) = clean_batch_lines([json.dumps(line).encode()], POLICY, EventTotal(None))
    batch = {"requests": [{"custom_id": "a", "params": line["body"]}]}
    stored_batch = POLICY.apply(batch, "/v1/messages/batches").request
    for request, path in [
        (json.loads(stored_line)["body"], "/v1/files/f1/content"),
        (stored_batch["requests"][0]["params"], "/v1/messages/batches/b1/results"),
    ]:
        results = "\n".join(
            map(json.dumps, make_results(request["messages"][0]["content"]))
        ).encode()
        lines = download_file(results, path).splitlines()
        assert list(map(json.loads, lines)) == make_results(f"&lt;s&gt;<s>{FILE}")
    for data in json.dumps({"text": ESCAPED}).encode() * 99, b"\xff" + ESCAPED.encode(), b"":
        assert download_file(data) == data
