"""Real servers with the one-layer model."""

import pytest

from support.model_servers import GO_CHATML, GO_PLAIN_TAGS, run_llama_server, run_ollama
from support.servers import run_stg_proxy


@pytest.fixture(scope="module")
def llama_url(tiny_gguf, tmp_path_factory):
    with run_llama_server(tmp_path_factory.mktemp("llama"), "-m", tiny_gguf) as url:
        yield url


@pytest.fixture(scope="module")
def proxy_url(llama_url, tmp_path_factory):
    with run_stg_proxy(llama_url, tmp_path_factory.mktemp("proxy") / "log") as url:
        yield url


@pytest.fixture(scope="module")
def ollama_url(tiny_gguf, tmp_path_factory):
    with run_ollama(tmp_path_factory.mktemp("ollama"), tiny_gguf) as (url, create):
        create("plain", GO_CHATML)
        create("tags", GO_PLAIN_TAGS)
        yield url
