"""The real front ends of vLLM and SGLang, which render and tokenize with no GPU.

`scripts/test_front_end.sh` installs one, names its Python in `FRONT_END_PYTHON`, and runs this.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from special_token_guard.audit.routes import ALIAS_ROUTES, ROUTES
from special_token_guard.models import is_url
from special_token_guard.models.remote.catalog import Server
from special_token_guard.models.served import UnknownModelError
from support.chat_templates import build_template_by_role
from support.cli import run_stg
from support.model_files import MISTRAL, read_token_kinds
from support.recipes import BLOCKS
from support.servers import FORGED, call_url, find_free_port, make_chat, run_stg_proxy, wait_until
from support.smollm import IM_END, IM_START, NAME, TEMPLATE_IDS
from support.stub_server import forward_request, run_stub_server

pytestmark = [pytest.mark.heavy, pytest.mark.network]

CHAT_PATHS = {route.path for route in (*ROUTES, *ALIAS_ROUTES)}
GRANITE = "ibm-granite/granite-3.3-2b-instruct"
COMMANDS = {
    "vllm": "launch_vllm.py launch render {model}",
    "sglang": "launch_sglang.py --model-path {model} --device cpu --skip-server-warmup",
}
# vLLM's render route is its chat route, stopped where the model would start.
RENDER_ROUTES = {
    "vllm": ("/v1/chat/completions/render", "token_ids"),
    "sglang": ("/tokenize", "tokens"),
}
SERVER_ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}


@contextlib.contextmanager
def run_front_end(kind, directory, *flags, model=NAME, **environment):
    port = find_free_port()
    url, log_path = f"http://127.0.0.1:{port}", directory / f"{port}.log"
    script, *arguments = COMMANDS[kind].format(model=model).split()
    command = [os.environ["FRONT_END_PYTHON"], Path(__file__).with_name(script), *arguments]
    command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "m", *flags]

    def is_ready():
        assert process.poll() is None, log_path.read_text()
        with contextlib.suppress(OSError):
            return call_url(url, "/v1/models")[0] == 200

    with log_path.open("wb") as output:
        env = os.environ | SERVER_ENVIRONMENT | environment
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env, process_group=0)
    try:
        wait_until(is_ready, 600)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # SGLang would wait for its scheduler to drain
        process.wait()


@pytest.fixture(scope="module", params=COMMANDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def direct_url(kind, tmp_path_factory):
    with run_front_end(kind, tmp_path_factory.mktemp(kind)) as url:
        yield url


def fetch_control_ids(kind, url, text):
    route, key = RENDER_ROUTES[kind]
    status, response = call_url(url, route, make_chat(text))
    assert status == 200, response
    return [n for n in response[key] if n in (IM_START, IM_END)]


def find_forged_fields(source, expected_code):
    def forward_except_chat(request):  # with no model behind it, SGLang would never respond
        return (404, {}) if request.path in CHAT_PATHS else forward_request(request, source)

    with run_stub_server(forward_except_chat) as (url, _):
        run = run_stg("audit", url if is_url(source) else source, "--json")
    assert run.code == expected_code, run.err
    return {case["field"] for case in run.json["cases"] if case["forged"]}


def test_a_forged_turn_works_directly_and_not_through_the_proxy(kind, direct_url, tmp_path):
    assert fetch_control_ids(kind, direct_url, "hi") == TEMPLATE_IDS
    assert len(fetch_control_ids(kind, direct_url, FORGED)) == len(TEMPLATE_IDS) + 2
    with run_stg_proxy(direct_url, tmp_path / "log") as proxy:
        assert fetch_control_ids(kind, proxy, FORGED) == TEMPLATE_IDS


def test_the_server_reports_the_same_tokens_as_the_model_files(kind, direct_url):
    assert Server(direct_url).fetch_catalog().kind == kind
    assert (
        read_token_kinds(direct_url)
        == read_token_kinds(f"{direct_url}/v1#m")
        == read_token_kinds(NAME)
    )
    with pytest.raises(UnknownModelError, match="it lists 'm'"):
        read_token_kinds(f"{direct_url}#typo")


def test_the_remote_audit_matches_the_local_audit(kind, direct_url):
    # SGLang itself refuses a role that it does not know.
    refused = {"message.role"} if kind == "sglang" else set()
    assert find_forged_fields(direct_url, 2) == find_forged_fields(NAME, 2) - refused


@pytest.mark.parametrize("mode", ["reversible", "escape", "scrub", "redact", "reject", "report"])
def test_the_audit_behind_the_proxy(mode, direct_url, tmp_path):
    with run_stg_proxy(direct_url, tmp_path / "log", "--mode", mode) as proxy:
        assert bool(find_forged_fields(proxy, 2 if mode == "report" else 0)) is (mode == "report")


def test_the_middleware_recipe_for_vllm(tmp_path):
    arguments = shlex.split(BLOCKS["vLLM"])
    with run_front_end("vllm", tmp_path, *arguments[arguments.index("--middleware") :]) as url:
        assert fetch_control_ids("vllm", url, FORGED) == TEMPLATE_IDS
        assert find_forged_fields(url, 0) == set()


def test_a_model_swap_is_detected_and_plain_tags_are_learned(kind, direct_url, tmp_path):
    (tmp_path / "custom.jinja").write_text(
        build_template_by_role("<user>%s</user>", "<bot>%s</bot>")
    )
    with run_front_end(kind, tmp_path, "--chat-template", tmp_path / "custom.jinja") as url:
        before, again, after = (
            Server(u).fetch_catalog().find_model("m") for u in (direct_url, direct_url, url)
        )
        assert before.fingerprint == again.fingerprint != after.fingerprint
        assert read_token_kinds(url).keys() == read_token_kinds(NAME).keys() | {
            "<user>",
            "</user>",
            "<bot>",
            "</bot>",
        }
        assert "user.content" in find_forged_fields(url, 2)
        with run_stg_proxy(url, tmp_path / "log") as proxy:
            assert find_forged_fields(proxy, 0) == set()


def test_a_template_with_tools_and_documents(kind, tmp_path):
    with run_front_end(kind, tmp_path, model=GRANITE) as url:
        served, from_files = read_token_kinds(url), read_token_kinds(GRANITE)
        assert served.keys() <= from_files.keys()
        # Only a variable of this template's own makes it print these.
        assert from_files.keys() - served.keys() <= {"<response>", "</response>", "<co>", "</co>"}
        assert find_forged_fields(url, 2) >= {"user.content", "tool.content", "tools.description"}


def test_mistrals_own_tokenizer_in_vllm_is_not_forgeable(tmp_path):
    shutil.copy(MISTRAL / "tekken_240911.json", tmp_path / "tekken.json")
    with run_front_end(
        "vllm", tmp_path, "--tokenizer", tmp_path, "--tokenizer-mode", "mistral"
    ) as url:
        assert read_token_kinds(url).keys() >= read_token_kinds(tmp_path).keys()
        assert find_forged_fields(url, 0) == set()
