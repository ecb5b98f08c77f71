"""Context managers that run llama-server and Ollama with a test's own configuration."""

import contextlib
import os
import subprocess

from support.servers import find_free_port, run_server


@contextlib.contextmanager
def run_llama_server(directory, *flags, port=None):
    port = port or find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = f"llama-server --host 127.0.0.1 --port {port} -np 1 -t 1 -c 2048 --no-warmup"
    # In router mode it would otherwise also list the models in the user's cache.
    env = os.environ | {"HOME": str(directory), "LLAMA_CACHE": str(directory / "cache")}
    with run_server(
        [*command.split(), *map(str, flags)], f"{url}/health", directory / "log", env=env
    ):
        yield url


@contextlib.contextmanager
def run_ollama(home, gguf_file):
    """Yields the server's URL, and a function that creates a model with a name and a template."""
    url = f"http://127.0.0.1:{find_free_port()}"
    env = os.environ | {"HOME": str(home), "OLLAMA_HOST": url}

    def create_model(name, template):
        settings = f'FROM {gguf_file}\nTEMPLATE """{template}"""\nPARAMETER num_thread 1\n'
        (home / "Modelfile").write_text(settings)
        subprocess.run(["ollama", "create", name], cwd=home, env=env, check=True)

    with run_server(["ollama", "serve"], url, home / "log", env=env):
        yield url, create_model


GO_CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
GO_PLAIN_TAGS = "{{ range .Messages }}<{{ .Role }}>{{ .Content }}</{{ .Role }}>{{ end }}<assistant>"
