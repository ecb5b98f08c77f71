"""A scanned tree cannot cause a request, choose where a credential goes, or run a program."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.cli import (
    FORGED,
    assert_one_line_error,
    commit_files,
    format_settings,
    run_git,
    run_stg,
    run_stg_process,
    write_files,
)

TOKEN = "<|zork|>"
TOKENIZER_CONFIG = {"added_tokens_decoder": {"1": {"content": TOKEN, "special": True}}}
MODEL_PATH = "model/tokenizer_config.json"
MODEL_FILES = {MODEL_PATH: json.dumps(TOKENIZER_CONFIG)}


class RecordingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.authorization_headers.append(self.headers["authorization"])
        self.send_error(404)

    do_HEAD = do_POST = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path_factory):
    """A loopback server that records requests. It is also the Hub endpoint of a subprocess."""
    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.authorization_headers = []
        server.address = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.address}"
        monkeypatch.setenv("STG_API_KEY", "test-api-key")
        monkeypatch.setenv("HF_TOKEN", "test-hub-token")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def build_model_settings(value):
    return {"pyproject.toml": format_settings(f"model = {json.dumps(value)}")}


@pytest.mark.parametrize("options", [[], ["--base", "HEAD"]], ids=["work-tree", "base"])
@pytest.mark.parametrize(
    "template",
    ["http://{}", "HTTP://{}/v1#name", "https://{}", " http://{}", "http://user:password@{}"],
)
def test_url_in_settings_is_refused(server, template, options):
    url = template.format(server.address)
    commit_files(MODEL_FILES | build_model_settings(["model", url]))
    assert_one_line_error(
        run_stg("scan", ".", *options), "pyproject.toml", f"model is {url!a}", "--model"
    )
    assert server.authorization_headers == []


def test_url_is_refused_even_if_it_is_also_a_relative_path(server):
    write_files({f"{server.url}/tokenizer_config.json": MODEL_FILES[MODEL_PATH]})
    write_files(build_model_settings(server.url))
    assert_one_line_error(run_stg("scan", "."), server.url, "--model")
    assert server.authorization_headers == []


@pytest.mark.parametrize("options", [[], ["--base", "HEAD"]], ids=["work-tree", "base"])
@pytest.mark.parametrize("source", ["owner/name", "owner/name@main", "hf://owner/name"])
def test_hub_id_or_missing_path_in_settings_is_refused(server, source, options):
    commit_files(build_model_settings(source))
    assert_one_line_error(run_stg_process("scan", ".", *options), f"model is {source!a}", "--model")
    assert server.authorization_headers == []


def test_model_flag_sends_the_api_key(server):
    write_files(build_model_settings("http://" + server.address + "/ignored"))
    assert_one_line_error(run_stg("scan", ".", "--model", server.url), "is no llama-server")
    assert set(server.authorization_headers) == {"Bearer test-api-key"}


def test_model_flag_sends_the_hub_token(server):
    write_files({"a.txt": ""})
    assert run_stg_process("scan", ".", "--model", "hf://owner/name").code == 1
    assert "Bearer test-hub-token" in server.authorization_headers


def test_model_flag_overrides_a_refused_setting(server):
    write_files(MODEL_FILES | build_model_settings(server.url) | {"a.txt": TOKEN})
    assert run_stg("scan", "a.txt", "--model", "model").code == 2
    assert server.authorization_headers == []


def test_references_in_model_files_are_not_followed(server):
    keys = ["name_or_path", "tokenizer_file", "vocab_file", "chat_template_file", "$ref"]
    config = TOKENIZER_CONFIG | dict.fromkeys(keys, server.url)
    config["auto_map"] = {"AutoTokenizer": ["owner/name--tokenization.Tokenizer", None]}
    write_files({MODEL_PATH: json.dumps(config), "a.txt": TOKEN} | build_model_settings("model"))
    assert run_stg_process("scan", "a.txt").code == 2
    assert server.authorization_headers == []


@pytest.mark.parametrize("prefix", ["{}/", "~/", "../"])
def test_local_model_outside_the_project_is_accepted(tmp_path, monkeypatch, prefix):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_files(MODEL_FILES | {"project/a.txt": TOKEN})
    os.chdir("project")
    write_files(build_model_settings(prefix.format(tmp_path) + "model"))
    assert run_stg("scan", "a.txt").code == 2


@pytest.mark.parametrize("key", ["model", "baseline"])
@pytest.mark.parametrize("template", ["/{}", "{}\0"], ids=["unc", "nul"])
def test_unc_path_or_nul_in_settings_is_refused(key, template):
    value = template.format(os.path.abspath(MODEL_PATH))
    commit_files(MODEL_FILES | {"pyproject.toml": format_settings(f"{key} = {json.dumps(value)}")})
    assert_one_line_error(run_stg("scan", ".", "--base", "HEAD"), f"{key} is {value!a}", f"--{key}")


def test_device_as_baseline_is_refused():
    write_files({"pyproject.toml": format_settings(f'baseline = "{os.devnull}"')})
    assert_one_line_error(run_stg("scan", "."), "baseline is", "not a local regular file")


def test_device_as_settings_file_is_refused():
    write_files({"a.txt": ""})
    os.symlink(os.devnull, "pyproject.toml")
    assert_one_line_error(run_stg("scan", "a.txt"), "pyproject.toml is not a regular file")


@pytest.fixture
def recording_program(tmp_path_factory):
    """The path of a program that creates a file with the suffix `.ran` beside itself."""
    path = tmp_path_factory.mktemp("program") / "post-index-change"
    path.write_text('#!/bin/sh\ntouch "$0.ran"\nexit 1\n')
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    "key", ["core.fsmonitor", "core.hooksPath", "filter.a=b.clean", "filter.a=b.process"]
)
def test_git_configuration_runs_no_program(recording_program, key):
    attributes = {".gitattributes": "*.json filter=a=b\n", "a.txt": TOKEN}
    commit_files(MODEL_FILES | build_model_settings("model") | attributes)
    run_git(
        "config", key, recording_program.parent if key == "core.hooksPath" else recording_program
    )
    marker = recording_program.with_suffix(".ran")
    os.utime(MODEL_PATH, (1, 1))  # git compares the content only if the timestamp changed
    assert run_stg("scan", ".", "--base", "HEAD").code == 2
    assert not marker.exists()

    os.utime(MODEL_PATH, (2, 2))
    subprocess.run(["git", "diff", "--name-only", "HEAD"], capture_output=True)
    assert marker.exists(), "plain git must run the program, or this case tests nothing"


def test_partial_clone_does_not_fetch_a_missing_object(server):
    commit_files({"pyproject.toml": format_settings()})
    object_id = run_git("rev-parse", "HEAD:pyproject.toml")
    os.remove(f".git/objects/{object_id[:2]}/{object_id[2:]}")
    run_git("config", "remote.origin.url", server.url)
    run_git("config", "remote.origin.promisor", "true")
    assert_one_line_error(run_stg("scan", ".", "--base", "HEAD"), "--base", object_id)
    assert server.authorization_headers == []


def test_embedded_bare_repository_is_refused():
    commit_files({"a.txt": FORGED})
    shutil.copytree(".git", "embedded")
    run_git("config", "--file", "embedded/config", "core.worktree", os.getcwd())
    assert_one_line_error(
        run_stg("scan", "../a.txt", "--base", "HEAD", cwd="embedded"), "bare repository"
    )


def test_lfs_model_is_compared_with_its_pointer():
    content = MODEL_FILES[MODEL_PATH].encode()
    pointer = (
        "version https://git-lfs.github.com/spec/v1\n"
        f"oid sha256:{hashlib.sha256(content).hexdigest()}\nsize {len(content)}\n"
    )
    commit_files({MODEL_PATH: pointer, "sub/a.txt": TOKEN} | build_model_settings("model"))
    write_files({MODEL_PATH: content})
    assert run_stg("scan", ".", "--base", "HEAD", cwd="sub").code == 2
    write_files({MODEL_PATH: content.replace(b"zork", b"zorg")})
    assert_one_line_error(
        run_stg("scan", ".", "--base", "HEAD", cwd="sub"), "differs from the base"
    )


@pytest.mark.parametrize("arguments", [["scan", "."], ["escape", ".", "--in-place"]])
def test_spawned_workers_import_no_module_from_the_working_directory(monkeypatch, arguments):
    """The spawn start method runs `python -c`, which puts the working directory in `sys.path`."""
    source = "open('imported', 'w').close()\n"
    write_files(
        {f"{name}.py": source for name in ("multiprocessing", "pickle", "special_token_guard")}
    )
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    write_files({f"{index}.txt": "plain text\n" * 100_000 + FORGED for index in range(8)})
    # Equivalent to the `stg` script, with a second thread so that the workers are not forked.
    script = (
        "import sys; del sys.path[0]; import threading; from special_token_guard.cli import main; "
        "threading.Thread(target=threading.Event().wait, daemon=True).start(); sys.exit(main())"
    )
    command = [sys.executable, "-c", script, *arguments, "--jobs", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert not os.path.exists("imported")
    assert "8 of 11 files" in result.stderr
