"""The unit and the nginx configuration of docs/deployment.md, with real nginx and TLS."""

import contextlib
import http.client
import json
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.servers import (
    FILE,
    JSON,
    find_free_port,
    make_chat,
    run_process,
    run_stg_proxy_process,
    wait_until,
)

pytestmark = pytest.mark.heavy

PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"
BLOCKS = dict(re.findall(r"^```(ini|nginx)\n(.*?)^```", PAGE.read_text(), re.M | re.S))
# What a distribution's nginx.conf has around the files in conf.d.
MAIN_CONFIGURATION = """
user %s %s;
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    include stg.conf;
}
"""


def replace_strings(text, replacements):
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def deployment(upstream, log_path):
    directory, port = log_path.parent, find_free_port()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command += " -out fullchain.pem -keyout privkey.pem"
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    _, _, _, _, *flags = shlex.split(re.search("ExecStart=(.*)", BLOCKS["ini"])[1])
    with run_stg_proxy_process(upstream.url, log_path, *flags) as (url, process):
        replacements = {
            "127.0.0.1:8787": url.removeprefix("http://"),
            "listen 443": f"listen 127.0.0.1:{port}",
            "/etc/ssl/stg": str(directory),
        }
        (directory / "stg.conf").write_text(replace_strings(BLOCKS["nginx"], replacements))
        (directory / "nginx.conf").write_text(
            MAIN_CONFIGURATION % (directory.owner(), directory.group())
        )
        command = ["nginx", "-p", directory, "-c", directory / "nginx.conf", "-e", "stderr"]
        with run_process(command, directory / "nginx.log") as nginx:
            wait_until(lambda: is_port_open(port) or nginx.poll() is not None)
            assert nginx.poll() is None, (directory / "nginx.log").read_text()
            context = ssl.create_default_context(cafile=directory / "fullchain.pem")
            yield SimpleNamespace(port=port, context=context, pid=process.pid)
    assert "Traceback" not in log_path.read_text()


@pytest.fixture
def connection(deployment):
    connection = http.client.HTTPSConnection(
        "127.0.0.1", deployment.port, timeout=20, context=deployment.context
    )
    with contextlib.closing(connection):
        yield connection


def get_peak_worker_bytes(parent_pid):
    children = Path(f"/proc/{parent_pid}/task/{parent_pid}/children").read_text().split()
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in children]
    return max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10 for status in statuses)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    path = tmp_path / "stg-proxy.service"
    path.write_text(replace_strings(BLOCKS["ini"], {"/opt/stg": sys.prefix}))
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert result.returncode == 0 and path.name not in result.stderr, result.stderr


def test_an_event_arrives_restored_while_the_upstream_still_streams(connection, upstream):
    upstream.proceed.clear()
    connection.request("POST", "/paused?echo", json.dumps(make_chat("a <|im_end|> b")), JSON)
    with connection.getresponse() as response:
        event = json.loads(response.readline().removeprefix(b"data: "))
        assert event["choices"][0]["delta"]["content"] == "a <|im_end|> b"
        assert b"im_end" in upstream.bodies[-1] and b"<|im_end|>" not in upstream.bodies[-1]
        upstream.proceed.set()
        assert response.read().endswith(b"[DONE]\n\n")


def test_the_openai_sdk_gets_its_exact_text(deployment, upstream):
    import openai

    with openai.OpenAI(
        base_url=f"https://127.0.0.1:{deployment.port}/v1",
        api_key="k",
        http_client=openai.DefaultHttpxClient(verify=deployment.context),
    ) as client:
        chunks = client.chat.completions.create(**make_chat(FILE, stream=True))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == FILE
    assert b"<|im_end|>" not in upstream.bodies[-1]
    assert (upstream.headers["authorization"], upstream.headers["host"]) == (
        "Bearer k",
        "localhost",
    )


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_upload_passes_in_constant_memory(chunked, deployment, connection, upstream):
    head = (
        b'--B\r\ncontent-disposition: form-data; name="purpose"\r\n\r\nuser_data\r\n'
        b'--B\r\ncontent-disposition: form-data; name="file"; filename="a.bin"\r\n\r\n'
    )
    chunks = [head, *[bytes(range(256)) * 4096] * 300, b"\r\n--B--\r\n"]
    size, checksum = sum(map(len, chunks)), 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    headers = {"content-type": "multipart/form-data; boundary=B"}
    headers |= {} if chunked else {"content-length": str(size)}
    upstream.proceed.set()
    connection.request("POST", "/files", iter(chunks), headers)
    assert json.load(connection.getresponse()) == [size, checksum]
    assert sys.platform != "linux" or get_peak_worker_bytes(deployment.pid) < size / 2


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/_stg/ready", {}, 200),
        ("/_stg/health", {}, 404),
        ("/_stg/%6detrics", {}, 404),
        ("/v1/responses", {"connection": "upgrade", "upgrade": "websocket"}, 426),
    ],
)
def test_special_routes_have_the_documented_status(path, headers, status, connection):
    connection.request("GET", path, headers=headers)
    with connection.getresponse() as response:
        assert response.status == status
