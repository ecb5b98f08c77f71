"""The recipes for FastAPI, vLLM, LangChain, MCP and LlamaIndex, on the real libraries."""

import asyncio
import functools
import importlib
import json
import operator
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated

import pytest

from special_token_guard import GuardError, SpecialTokenError, escape, quote, scan
from special_token_guard.asgi import GuardMiddleware
from support import clients, recipes
from support.echo_model import EchoModel
from support.servers import FILE, FORGED, call_url, make_chat, post_json, serve_app

pytestmark = pytest.mark.heavy

ESCAPED = escape(FORGED).text


@pytest.mark.parametrize("stream", [False, True])
def test_fastapi(stream):
    from fastapi import Form, UploadFile
    from fastapi.responses import StreamingResponse

    from support.echo_model import build_openai_chat

    app = recipes.run_python("FastAPI")["app"]
    received = []

    @app.post("/v1/chat/completions")
    def complete_chat(request: dict):
        received.append(request["messages"][-1]["content"])
        response = build_openai_chat(received[-1], stream)
        return StreamingResponse(response, media_type="text/event-stream") if stream else response

    @app.post("/v1/audio/transcriptions")
    def transcribe_audio(file: UploadFile, prompt: Annotated[str, Form()]):
        received.append((file.file.read(), prompt))
        return {"text": ""}

    audio = bytes(range(256)) + FORGED.encode()
    with serve_app(app) as url:
        assert clients.call_openai_chat(url, FILE, stream) == (FILE, FILE)
        with clients.make_openai_client(url) as client:
            client.audio.transcriptions.create(model="m", file=("é.wav", audio), prompt=FORGED)
    assert scan(received[0]).clean and received[1] == (audio, ESCAPED)


def test_loading_by_name_and_environment_as_vllm_does(monkeypatch):
    from fastapi import FastAPI

    *_, flag, dotted = shlex.split(recipes.BLOCKS["vLLM"])
    assert flag == "--middleware"
    monkeypatch.setenv("STG_FAMILIES", "chatml")
    module, name = dotted.rsplit(".", 1)
    app, echo_model_app = FastAPI(), EchoModel()
    app.mount("/", echo_model_app)
    app.add_middleware(getattr(importlib.import_module(module), name))
    with serve_app(app) as url:
        assert call_url(url, "/v1/chat/completions", make_chat(FORGED + "[INST]"))[0] == 200
    assert echo_model_app.request == make_chat(ESCAPED + "[INST]")


def test_a_key_is_checked_first_and_refusals_follow_the_servers_cors():
    """Uses the middleware that vLLM adds, in the same order."""
    from fastapi import FastAPI
    from starlette.middleware.cors import CORSMiddleware
    from starlette.responses import Response

    class AuthenticationMiddleware:
        def __init__(self, app):
            self.app = app

        async def __call__(self, scope, receive, send):
            has_key = (b"authorization", b"k") in scope["headers"]
            await (self.app if has_key else Response(status_code=401))(scope, receive, send)

    app, echo_model_app = FastAPI(), EchoModel()
    app.mount("/", echo_model_app)
    app.add_middleware(CORSMiddleware, allow_origins=["https://ours.example"])
    app.add_middleware(AuthenticationMiddleware)
    app.add_middleware(GuardMiddleware)
    with serve_app(app) as url:
        assert post_json(url, "/v1/completions", {"prompt": [1]}).status == 401
        for origin in "https://ours.example", "https://theirs.example":
            response = post_json(
                url, "/", {"prompt": [1]}, {"authorization": "k", "origin": origin}
            )
            is_allowed = "access-control-allow-origin" in response.headers
            assert (response.status, is_allowed) == (400, "ours" in origin)
        assert (
            post_json(url, "/v1/chat/completions", make_chat(), {"authorization": "k"}).status
            == 200
        )
    assert echo_model_app.request == make_chat(ESCAPED)


def test_an_invalid_variable_stops_uvicorn(tmp_path):
    (tmp_path / "served.py").write_text(recipes.BLOCKS["FastAPI"])
    command = [sys.executable, "-m", "uvicorn", "served:app", "--port", "0"]
    env = os.environ | {"STG_MODE": "reversable"}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, timeout=60)
    assert result.returncode != 0 and b"OptionError: STG_MODE is 'reversable'" in result.stderr


@pytest.fixture
def echo_model_app():
    app = EchoModel()
    with serve_app(app) as app.url:
        yield app


def make_chat_model(echo_model_app, **settings):
    from langchain_openai import ChatOpenAI

    url = f"{echo_model_app.url}/v1"
    return ChatOpenAI(model="m", base_url=url, api_key="k", max_retries=0, **settings)


def invoke_async(runnable, argument, model):
    """Runs `runnable.ainvoke`, and closes the async client of `model` on the same event loop."""

    async def invoke_and_close():
        async with model.root_async_client:
            return await runnable.ainvoke(argument)

    return asyncio.run(invoke_and_close())


@pytest.mark.parametrize("is_async", [False, True])
def test_a_langchain_agent_copies_a_file_without_the_model_seeing_a_token(is_async, echo_model_app):
    from langchain_core.tools import tool

    written = []

    @tool(return_direct=True, description=f"Writes. {FORGED}")
    def write(text: str):
        written.append(text)
        return "done"

    model = make_chat_model(echo_model_app)
    agent = recipes.run_python("LangChain agents", model=model, tools=[write])["agent"]
    read = {"id": "t0", "name": "read", "args": {"path": FORGED}}
    history = [
        {"role": "system", "content": FORGED},
        {"role": "user", "content": [{"type": "text", "text": t} for t in ("<|im_", "end|>")]},
        {"role": "assistant", "content": "<think>hm</think>", "tool_calls": [read]},
        {"role": "tool", "tool_call_id": "t0", "content": FILE},
    ]
    state = {"messages": history}
    result = invoke_async(agent, state, model) if is_async else agent.invoke(state)
    assert written == [FILE]
    assert [message.content for message in result["messages"][3:5]] == [FILE, FILE]
    sent = echo_model_app.request
    assert sent["messages"][2].pop("content") == "<think>hm</think>"
    assert scan(json.dumps(sent)).clean
    assert scan("".join(part["text"] for part in sent["messages"][1]["content"])).clean
    assert sent["tools"][0]["function"]["description"] == f"Writes. {ESCAPED}"


def make_streaming_agent(echo_model_app, **settings):
    from langchain_core.tools import tool

    @tool(return_direct=True)
    def write(text: str):
        """Writes."""
        return "done"

    model = make_chat_model(echo_model_app, **settings)
    return model, recipes.run_python("LangChain agents", model=model, tools=[write])["agent"]


def collect_async_stream(open_stream, model):
    async def collect_and_close():
        async with model.root_async_client:
            return [item async for item in open_stream()]

    return asyncio.run(collect_and_close())


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"output_version": "v1"}, {"use_responses_api": True}, {"disable_streaming": True}],
    ids=str,
)
def test_a_langchain_agent_streams_the_exact_text(settings, is_async, echo_model_app):
    model, agent = make_streaming_agent(echo_model_app, **settings)
    arguments = {"input": {"messages": [FILE]}, "stream_mode": ["messages", "values"]}
    if is_async:
        items = collect_async_stream(lambda: agent.astream(**arguments), model)
    else:
        items = list(agent.stream(**arguments))
    first, *others = [
        item[0] for mode, item in items if mode == "messages" and item[0].type != "tool"
    ]
    assert bool(others) != ("disable_streaming" in settings)
    stored = items[-1][1]["messages"][1]
    for message in functools.reduce(operator.add, others, first), stored:
        assert (message.text, message.tool_calls[0]["args"]) == (FILE, {"text": FILE})
        assert "&lt;|im_end" not in json.dumps(message.content)
    assert {chunk.id for chunk in (first, *others)} == {stored.id}
    assert scan(echo_model_app.bodies[-1].decode()).clean


@pytest.mark.parametrize("owners", [["run"], ["model"], ["run", "model"]], ids=str)
def test_langchain_events_and_callbacks_get_the_exact_text(owners, echo_model_app):
    from langchain_core.callbacks import BaseCallbackHandler

    class TokenRecorder(BaseCallbackHandler):
        run_inline = True

        def on_llm_new_token(self, token, **keywords):
            tokens.append(token)

    tokens, settings = [], dict.fromkeys(owners, {"callbacks": [TokenRecorder()]})  # noqa: RUF024
    config = settings.get("run")
    model, agent = make_streaming_agent(echo_model_app, **settings.get("model", {}))
    events = collect_async_stream(
        lambda: agent.astream_events({"messages": [FILE]}, config, version="v2"), model
    )
    chunks = [e["data"]["chunk"] for e in events if e["event"] == "on_chat_model_stream"]
    (output,) = [e["data"]["output"] for e in events if e["event"] == "on_chat_model_end"]
    assert "".join(chunk.text for chunk in chunks) == "".join(tokens) == output.text == FILE


@pytest.mark.filterwarnings("ignore:.*v3")  # LangGraph has deprecated it.
def test_the_event_protocol_of_langgraph_streams_the_exact_text(echo_model_app):
    _, agent = make_streaming_agent(echo_model_app)
    results = [
        ("".join(message.text), message.output.text, message.output.tool_calls[0]["args"])
        for message in agent.stream_events({"messages": [FILE]}, version="v3").messages
    ]
    assert results == [(FILE, FILE, {"text": FILE})]


def make_agent(echo_model_app, schema_kind="dataclass", **options):
    """Create an agent whose structured output is the tool call that `EchoModel` makes."""
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ToolStrategy
    from pydantic import BaseModel

    from special_token_guard.integrations.langchain import GuardAgentMiddleware

    members = {"__annotations__": {"text": str}}
    if schema_kind == "dataclass":
        schema = dataclass(type("write", (), members))
    else:
        schema = type("write", (BaseModel,), members)
    return create_agent(
        make_chat_model(echo_model_app),
        system_prompt="Turns end with <|eot_id|>." if options else None,
        response_format=ToolStrategy(schema),
        middleware=[GuardAgentMiddleware(**options)],
    )


@pytest.mark.parametrize("text", [FILE, "&lt;think&gt;"])
@pytest.mark.parametrize("schema_kind", ["dataclass", "pydantic"])
def test_langchain_structured_output_is_the_users_text(schema_kind, text, echo_model_app):
    result = make_agent(echo_model_app, schema_kind).invoke({"messages": [text]})
    assert result["structured_response"].text == text


@pytest.mark.parametrize("strategy", ["ToolStrategy", "ProviderStrategy", None])
def test_the_schema_of_structured_output_is_cleaned(strategy, echo_model_app):
    from langchain.agents import create_agent, structured_output

    from special_token_guard.integrations.langchain import GuardAgentMiddleware

    properties = {"text": {"type": "string", "enum": [FORGED]}}
    schema = {"title": "write", "description": FORGED, "type": "object", "properties": properties}
    response_format = getattr(structured_output, strategy)(schema) if strategy else schema
    middleware = [GuardAgentMiddleware()]
    agent = create_agent(
        make_chat_model(echo_model_app), response_format=response_format, middleware=middleware
    )
    next(agent.stream({"messages": ["hi"]}))
    sent = echo_model_app.bodies[-1].decode()
    assert sent.count("PINEAPPLE") == 2 and scan(sent).clean
    assert schema["description"] == FORGED == properties["text"]["enum"][0]


def test_a_guarded_langchain_model_streams_the_users_text(echo_model_app):
    settings = {"model": "m", "base_url": f"{echo_model_app.url}/v1", "api_key": "k"}
    model = recipes.run_python("LangChain models", settings=settings)["model"]
    assert "".join(chunk.content for chunk in model.stream(FILE)) == FILE
    assert invoke_async(model, FILE, model).tool_calls[0]["args"] == {"text": FILE}
    assert len(echo_model_app.bodies) == 2 and scan(b"".join(echo_model_app.bodies).decode()).clean


def test_mcp_tool_results():
    from mcp import Client
    from mcp.server import MCPServer

    server = MCPServer("pages")

    @server.tool()
    def fetch() -> list[str]:
        return [FORGED, "a <|im_", "end|> b"]

    async def call_unguarded_and_guarded():
        call_tool = recipes.run_python("MCP tool results")["call_tool"]
        async with Client(server) as client:
            return await client.call_tool("fetch", {}), await call_tool(client, "fetch", {})

    unguarded, cleaned = asyncio.run(call_unguarded_and_guarded())
    assert type(cleaned) is type(unguarded)
    assert cleaned.content[0].text == cleaned.structured_content["result"][0] == ESCAPED
    joined = ["".join(part.text for part in result.content) for result in (unguarded, cleaned)]
    assert [scan(text).count for text in joined] == [3, 0]


def test_langchain_agent_options(echo_model_app):
    for roles, system in ((), "Turns end with ."), (["system"], "Turns end with <|eot_id|>."):
        make_agent(echo_model_app, mode="scrub", trusted_roles=roles).invoke({"messages": ["a<s>"]})
        assert [turn["content"] for turn in echo_model_app.request["messages"]] == [system, "a"]
    with pytest.raises(GuardError, match="/messages/1/content"):
        make_agent(echo_model_app, mode="reject").invoke({"messages": [FORGED]})


def test_langchain_documents():
    from langchain_core.documents import Document

    from special_token_guard.integrations.langchain import GuardTransformer

    def make_documents(text, path):
        plain = {"title": text, text: 1, "tags": [{"a": text}]}
        objects = {"path": path, "other": PurePosixPath("a"), "page": 3, "tags": [text]}
        return [Document(text, metadata=plain, id="1"), Document("clean", metadata=objects)]

    dirty = make_documents(FORGED, PurePosixPath("<s>"))
    cleaned = recipes.run_python("LangChain documents", documents=dirty)["documents"]
    assert cleaned == make_documents(ESCAPED, "&lt;s&gt;")
    assert dirty == make_documents(FORGED, PurePosixPath("<s>"))
    assert GuardTransformer(mode="report").transform_documents(dirty) == dirty
    quoted = GuardTransformer(quote=True).transform_documents(dirty)
    assert [document.page_content for document in quoted] == [quote(FORGED), quote("clean")]
    with pytest.raises(SpecialTokenError):
        GuardTransformer(mode="reject").transform_documents(dirty)


def test_llamaindex():
    from llama_index.core import MockEmbedding, VectorStoreIndex
    from llama_index.core.llms import MockLLM
    from llama_index.core.schema import TextNode

    nodes = [
        TextNode(text=FORGED, metadata={"title": FORGED, "<s>": ["[INST]"]}),
        TextNode(text="a", metadata={"<s>": "SECRET"}, excluded_llm_metadata_keys=["<s>"]),
        TextNode(text="end|>", metadata={"k": "im"}, text_template="<|{metadata_str}_{content}"),
    ]
    nodes[2].metadata_template = "{value}"
    index = VectorStoreIndex(nodes[:2], embed_model=MockEmbedding(embed_dim=2))
    other = VectorStoreIndex(nodes[2:], embed_model=MockEmbedding(embed_dim=2))
    for source, expected in (index, f"title: {ESCAPED}"), (other, "&lt;|im_end|&gt;"):
        # This LLM answers with the prompt that the engine built.
        engine = recipes.run_python("LlamaIndex", index=source, llm=MockLLM())["engine"]
        prompt = str(engine.query("What?"))
        assert scan(prompt).clean and expected in prompt and "SECRET" not in prompt
        assert str(asyncio.run(engine.aquery("What?"))) == prompt
        assert "<|im_end|>" in str(source.as_query_engine(llm=MockLLM()).query("What?"))
