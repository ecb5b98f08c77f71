import gc
import os
import signal
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from special_token_guard.models.readers.hub import MAX_TIMEOUT_SECONDS
from support.gguf_writer import write_gguf
from support.sizes import select_size
from support.smollm import MARKUP, NAME

# A background job ignores SIGINT, and `nohup` SIGHUP. The commands that tests interrupt would
# inherit that, and never exit.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

# These fixtures download from the Hub, so every test that uses one gets the `network` marker.
NETWORK_FIXTURES = {"smol", "granite", "gguf_file", "tiny_gguf"}

# Seeded, so that failures reproduce. EXAMPLES=20000 runs more examples, with a random seed.
settings.register_profile(
    "project",
    max_examples=int(os.environ.get("EXAMPLES", select_size(local=30, full=300))),
    derandomize="EXAMPLES" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("project")


# The frameworks read these on import. No test may fetch a price list or send a trace.
OFFLINE_ENVIRONMENT = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OLLAMA_NO_CLOUD": "1",
}
os.environ.update(OFFLINE_ENVIRONMENT)

# Tests also download through transformers, which reads this variable on import.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > MAX_TIMEOUT_SECONDS:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_TIMEOUT_SECONDS)


def pytest_configure(config):
    # No test may use the user's Hyperscan cache. Models still come from the user's Hub cache.
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(user_cache, "huggingface"))
    cache_directory = tempfile.TemporaryDirectory(prefix="stg-test-cache-")
    config.add_cleanup(cache_directory.cleanup)
    os.environ["XDG_CACHE_HOME"] = cache_directory.name
    # Subprocesses buffer their output, as they do for a user.
    os.environ.pop("PYTHONUNBUFFERED", None)
    # Under PYTHONDONTWRITEBYTECODE, every subprocess would compile all of its imports. Cache the
    # bytecode in pytest's cache directory, which leaves the source directories unmodified.
    if sys.dont_write_bytecode and hasattr(config, "cache"):
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = str(config.cache.mkdir("bytecode"))
        sys.dont_write_bytecode = False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Excludes imported modules from garbage collection: a full pass over them takes a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if NETWORK_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.network)


@pytest.fixture(scope="module", autouse=True)
def _collect_garbage():
    """Reports a module's unclosed resources in that module, and freezes the caches it filled."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def gguf_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    write_gguf(NAME, path)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """One layer of SmolLM2, whose vocabulary has Qwen3's markup as control tokens."""
    path = tmp_path_factory.mktemp("tiny") / "tiny.gguf"
    write_gguf(NAME, path, layers=1, renamed=MARKUP)
    yield path
    path.unlink()
