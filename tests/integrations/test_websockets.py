"""A guarded client opens no WebSocket, since no HTTP transport would see its messages."""

import asyncio
import contextlib
import threading

import httpx
import openai
import pytest
from websockets.sync.server import serve

from special_token_guard import GuardError
from special_token_guard.integrations.sdk import guard_client
from support.servers import FORGED

# Importing `openai.resources.beta` takes over a second.
CONNECTORS = {
    "responses": lambda client: client.responses.connect(),
    "realtime": lambda client: client.realtime.connect(model="m"),
    "beta": pytest.param(
        lambda client: client.beta.realtime.connect(model="m"), marks=pytest.mark.heavy
    ),
}
REFUSAL = "a WebSocket cannot be checked; use HTTP"


@pytest.fixture(scope="module")
def server():
    def echo_message(connection):
        connection.send(connection.recv())

    with serve(echo_message, "127.0.0.1", 0) as instance:
        thread = threading.Thread(target=instance.serve_forever)
        thread.start()
        instance.url = f"http://127.0.0.1:{instance.socket.getsockname()[1]}/v1"
        yield instance
    thread.join()


@pytest.mark.parametrize("connect", CONNECTORS.values(), ids=CONNECTORS)
def test_openai_and_its_copies_refuse(connect, server, caplog):
    websocket_url = server.url.replace("http", "ws")
    with guard_client(openai.OpenAI(base_url=server.url, api_key="k"), mode="report") as client:
        copies = client.copy(), client.with_options(websocket_base_url=websocket_url)
        for guarded in client, *copies, guard_client(client):
            assert isinstance(guarded, openai.OpenAI)
            with pytest.raises(GuardError, match=REFUSAL), connect(guarded):
                pass
    assert sum(message.startswith("refused (websocket)") for message in caplog.messages) == 4


@pytest.mark.parametrize("connect", CONNECTORS.values(), ids=CONNECTORS)
def test_async_openai_refuses(connect, server):
    async def open_connection():
        original = openai.AsyncOpenAI(base_url=server.url, api_key="k")
        async with guard_client(original) as client, connect(client):
            pass

    with pytest.raises(GuardError, match=REFUSAL):
        asyncio.run(open_connection())


def test_azure_refuses(server):
    original = openai.AzureOpenAI(azure_endpoint=server.url, api_key="k", api_version="1")
    with guard_client(original) as client, pytest.raises(GuardError, match=REFUSAL):
        client.with_options(timeout=9).realtime.connect(model="m").enter()


def test_the_original_client_still_connects(server):
    original = openai.OpenAI(base_url=server.url, api_key="k")
    with guard_client(original), original.responses.connect() as connection:
        connection.send_raw(FORGED)
        assert connection.recv_bytes().decode() == FORGED


@pytest.mark.parametrize(("exempt", "expected_status"), [([], 426), (["/live"], 101)])
def test_an_upgrade_through_httpx_gets_426_unless_exempt(exempt, expected_status):
    original = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(101)))
    with guard_client(original, exempt=exempt) as client:
        response = client.get("http://server/live", headers={"Upgrade": "WebSocket"})
    assert response.status_code == expected_status


@pytest.mark.heavy
def test_the_agents_sdk_refuses(server):
    agents = pytest.importorskip("agents")

    async def run_agent():
        async with guard_client(openai.AsyncOpenAI(base_url=server.url, api_key="k")) as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses_websocket=True)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            await agents.Runner.run(agents.Agent("a", model="m"), FORGED, run_config=config)

    with pytest.raises(GuardError, match=REFUSAL):
        asyncio.run(run_agent())


@pytest.mark.heavy
@pytest.mark.parametrize(
    "connect",
    [
        lambda client: client.live.connect(model="m"),
        lambda client: client.interactions.connect("id"),
    ],
    ids=["live", "interactions"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")  # These APIs are experimental.
def test_google_genai_refuses(connect, server):
    genai = pytest.importorskip("google.genai")

    async def open_connection():
        client = guard_client(genai.Client(api_key="k", http_options={"base_url": server.url}))
        with contextlib.closing(client):
            async with client.aio, connect(client.aio):
                pass

    with pytest.raises(GuardError, match=REFUSAL):
        asyncio.run(open_connection())
