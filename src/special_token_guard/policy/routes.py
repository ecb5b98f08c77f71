"""The table of known routes: what each one is, and which of its fields no model reads.

A path is matched in two ways, because servers normalize paths differently:

    path                               find_route    is_exact_route
    /v1/vector_stores                  vector_stores  True
    /gateway/v1//vector_stores/        vector_stores  False
    /v1/chat/completions/../files      files          False
    /v1/my-route                       other          False

`find_route` matches the end of the normalized path. That is enough to make a check stricter.
Only a request that also passes `is_exact_route` may have data, which is not checked. So no spelling
of a path turns model input into data, and an unknown route or field is always model input.
"""

import posixpath
import re
from functools import lru_cache
from typing import Literal, NamedTuple
from urllib.parse import parse_qs, unquote

type RouteKind = Literal[
    "chat",  # a template frames the text; also any unknown route
    "raw",  # the client writes the whole prompt
    "pooling",  # embedding, rerank or classification input, which the client may have framed
    "tokenizer",  # text that is only tokenized
    "upload",  # a form with files, of any size
    "data",  # a body that no model reads, of any size
]


class Route(NamedTuple):
    """A group of paths that are treated alike. `request/fields.py` has the syntax of fields."""

    label: str  # for metrics
    kind: RouteKind
    paths: tuple[str, ...] = ()  # without a version prefix; `*` is one id
    data_fields: tuple[str, ...] = ()  # no model reads them
    raw_fields: tuple[str, ...] = ()  # tokenized without a template
    # Raw fields that llama-server tokenizes with `parse_special` off.
    plain_text_fields: tuple[str, ...] = ()
    # Strings that the server encodes one by one, so that no token can span two of them.
    separate_fields: tuple[str, ...] = ()
    # The `data_fields` hold on these types of server ("" is unknown), or on all if there is none.
    server_types: tuple[str, ...] = ()
    # They also hold only in a body of the API's shape: an application may have the same path.
    required_keys: tuple[str, ...] = ()
    excluded_keys: tuple[str, ...] = ()
    stores_history: bool = False  # the server may keep the conversation, or return parts of it
    returns_prompt: bool = False  # a client may send the response on as a raw prompt
    returns_batch: bool = False  # the response is a file, which may be the results of a batch
    accepts_token_ids: bool = False  # as pooling input
    stores_files: bool = False  # the form's text fields are not a prompt, so they need no edit
    has_purpose: bool = False  # the field `purpose` says whether the file is a batch of requests
    may_hold_batch: bool = False  # of Gemini's, which `request/gemini_files.py` checks
    manages_models: bool = False  # it names a model without running it


_RAW_KEYS = ("prompt", "suffix", "input_prefix", "input_suffix", "input_extra", "text", "inputs")
_VERTEX_FIELDS = tuple(f"instances/*/{key}" for key in _RAW_KEYS)
RAW_TEXT_FIELDS = _RAW_KEYS + _VERTEX_FIELDS
# The keys that hold the input of a pooling request, in any server's API.
POOLING_KEYS = frozenset({
    "content", "data", "data_1", "data_2", "documents", "input", "inputs", "items", "prompt",
    "queries", "query", "requests", "text", "text_1", "text_2", "texts",
})  # fmt: skip

_ACCOUNTING = ("metadata", "user", "safety_identifier", "prompt_cache_key")
_MCP_TOOL = tuple(f"tools/*[mcp]/{key}" for key in ("headers", "authorization", "server_url"))
_MCP_SERVER = ("mcp_servers/*/authorization_token", "mcp_servers/*/url")
# A grader that runs no model. The others have a prompt in `input`.
_GRADER_MEMBERS = ("[python]/source", "[string_check]/input", "[string_check]/reference", "/name")
_GRADERS = tuple(
    f"{grader}{member}"
    for root in ("grader", "method/reinforcement/grader", "testing_criteria/*")
    for grader in (root, f"{root}[multi]/graders", f"{root}[multi]/graders/*")
    for member in _GRADER_MEMBERS
)
_INLINE_BATCH = ("batch/displayName", "batch/inputConfig/requests/requests/*/metadata")
_VECTOR_STORE = ("name", "description", "metadata", "attributes", "files/*/attributes", "filters")


def _define_route(label: str, kind: RouteKind, paths: str, **properties: object) -> Route:
    return Route(label, kind, tuple(paths.split()), **properties)  # type: ignore[arg-type]


# fmt: off
ROUTES = (
    _define_route("chat", "chat", "/chat/completions /chat/completion /chat/completions/batch",
        data_fields=_ACCOUNTING, required_keys=("messages",)),
    _define_route("stored_chat", "chat", "/chat/completions/* /chat/completions/*/messages",
        data_fields=("metadata",), stores_history=True),
    _define_route("responses", "chat",
        "/responses /responses/compact /responses/* /responses/*/cancel"
        " /responses/*/input_items",
        data_fields=_ACCOUNTING + _MCP_TOOL, stores_history=True),
    _define_route("conversations", "chat",
        "/conversations /conversations/* /conversations/*/items /conversations/*/items/*",
        data_fields=("metadata",), stores_history=True),
    _define_route("assistants", "chat",
        "/assistants /assistants/* /threads /threads/* /threads/*/messages"
        " /threads/*/messages/* /threads/*/runs /threads/*/runs/* /threads/*/runs/*/cancel"
        " /threads/*/runs/*/submit_tool_outputs /threads/*/runs/*/steps"
        " /threads/*/runs/*/steps/*",
        data_fields=("metadata", "thread/metadata"), stores_history=True),
    _define_route("messages", "chat", "/v1/messages", data_fields=("metadata", *_MCP_SERVER)),
    _define_route("message_batches", "chat", "/messages/batches", stores_history=True,
        data_fields=tuple(f"requests/*/params/{name}" for name in ("metadata", *_MCP_SERVER))),
    _define_route("batch_results", "chat", "/messages/batches/*/results /files/*/content",
        stores_history=True, returns_batch=True),
    _define_route("count_tokens", "chat",
        "/messages/count_tokens /chat/completions/input_tokens /models/*:countTokens",
        data_fields=_MCP_SERVER),
    _define_route("count_response_tokens", "chat", "/responses/input_tokens",
        data_fields=_MCP_TOOL, stores_history=True),
    _define_route("generate_content", "chat",
        "/models/*:generateContent /models/*:streamGenerateContent",
        data_fields=("labels",)),
    _define_route("cached_contents", "chat", "/cachedContents /cachedContents/*",
        data_fields=("displayName",), stores_history=True),
    _define_route("interactions", "chat", "/interactions /interactions/* /interactions/*/cancel",
        data_fields=("tools/*[mcp_server]/headers",), stores_history=True),
    _define_route("ollama_chat", "chat", "/api/chat"),
    _define_route("ollama_generate", "chat", "/api/generate"),
    _define_route("render_chat", "chat",
        "/apply-template /chat/completions/render /messages/render /responses/render",
        returns_prompt=True),
    _define_route("completions", "raw",
        "/completions /completion /generate /generate_stream /vertex_generate"
        " /api/extra/generate/stream",
        raw_fields=RAW_TEXT_FIELDS),
    _define_route("infill", "raw", "/infill",
        raw_fields=RAW_TEXT_FIELDS,
        plain_text_fields=("input_extra", "input_prefix", "input_suffix")),
    _define_route("render_completions", "raw", "/completions/render",
        raw_fields=RAW_TEXT_FIELDS, returns_prompt=True),
    # SageMaker's route dispatches to any other.
    _define_route("invocations", "pooling", "/invocations", raw_fields=RAW_TEXT_FIELDS),
    # OpenAI's API takes ids here, and LangChain sends them by default.
    _define_route("embeddings", "pooling",
        "/embeddings /embedding /embed /models/*:embedContent /models/*:batchEmbedContents",
        separate_fields=("input/*", "inputs/*", "texts/*"), accepts_token_ids=True),
    _define_route("rerank", "pooling", "/rerank /reranking /score"),
    _define_route("pooling", "pooling", "/pooling /classify /encode"),
    _define_route("tokenize", "tokenizer", "/tokenize /detokenize /api/extra/tokencount",
        returns_prompt=True),
    _define_route("vector_stores", "chat",
        "/vector_stores /vector_stores/* /vector_stores/*/files /vector_stores/*/files/*"
        " /vector_stores/*/file_batches /vector_stores/*/search",
        data_fields=_VECTOR_STORE),
    _define_route("graders", "chat",
        "/evals /evals/* /evals/*/runs /fine_tuning/jobs /fine_tuning/alpha/graders/run"
        " /fine_tuning/alpha/graders/validate",
        data_fields=("name", "metadata", *_GRADERS)),
    _define_route("batches", "chat", "/batches /batches/*",
        data_fields=("metadata",), stores_history=True),
    _define_route("inline_batches", "chat", "/models/*:batchGenerateContent",
        data_fields=_INLINE_BATCH, stores_history=True),
    _define_route("containers", "chat", "/containers", data_fields=("name",)),
    _define_route("vaults", "chat",
        "/vaults /vaults/* /vaults/*/credentials /vaults/*/credentials/*",
        data_fields=("auth", "name", "display_name", "metadata")),
    _define_route("uploads", "chat", "/uploads", data_fields=("filename",)),
    _define_route("tools", "chat", "/tools",
        data_fields=("params",), server_types=("llama-server", ""),
        required_keys=("tool",), excluded_keys=("messages",)),
    _define_route("resume_stream", "chat", "/v1/stream /v1/stream/*"),
    _define_route("files", "upload", "/files", stores_files=True, has_purpose=True),
    _define_route("file_parts", "upload",
        "/uploads/*/parts /containers/*/files /skills /skills/*/versions", stores_files=True),
    _define_route("media", "upload",
        "/audio/transcriptions /audio/translations /audio/voices /audio/voice_consents"
        " /images/edits /images/variations /videos /videos/characters /videos/edits"
        " /videos/extensions"),
    _define_route("gemini_files", "data", "/upload/*/files", may_hold_batch=True),
    _define_route("blobs", "data",
        "/api/blobs/* /upload/*/fileSearchStores/*:uploadToFileSearchStore"),
    _define_route("cors_proxy", "data", "/cors-proxy"),
    _define_route("models", "chat",
        "/api/pull /api/push /api/create /api/copy /api/delete /api/show /models /models/load"
        " /models/unload",
        manages_models=True),
)
# fmt: on
UNKNOWN_ROUTE = Route("other", "chat")
# Any application may have these paths, so they match only whole. TGI and Vertex AI use them.
GENERIC_ROUTES = (
    _define_route("root", "chat", "/", raw_fields=("inputs",)),
    _define_route("predict", "chat", "/predict", raw_fields=_VERTEX_FIELDS),
)

_MAX_SUFFIX_CHARACTERS = 512
# What providers put before their routes. A client's base URL is removed before an exact match.
_EXACT_PREFIX = re.compile(r"(?:/openai|/anthropic|/api)?(?:/v[12](?:alpha|beta)?)?(?:/openai)?")
_EXACT_PATH = re.compile(r"(?:/[\w-][\w.:-]*)+", re.ASCII)
_GENERIC_ROUTE_BY_PATH = {route.paths[0]: route for route in GENERIC_ROUTES}
# Of two paths that match the same text, the one with fewer ids wins.
_PATHS = sorted(
    ((path, route) for route in ROUTES for path in route.paths), key=lambda pair: pair[0].count("*")
)
_SUFFIX = re.compile(
    "/(?:{})".format(
        "|".join(re.escape(path[1:]).replace(r"\*", "[^/]+") + r"\Z()" for path, _ in _PATHS)
    )
)
_UNICODE_ESCAPE = re.compile(r"%u([0-9a-fA-F]{4})")  # obsolete, but llama.cpp decodes it


@lru_cache(maxsize=256)
def find_route(path: str) -> Route:
    """Return the route that the URL path `path` may reach, whatever its prefix and spelling."""
    if route := _GENERIC_ROUTE_BY_PATH.get(path):
        return route
    if "%" in path:
        path = unquote(_UNICODE_ESCAPE.sub(lambda code: chr(int(code[1], 16)), path))
    match = _SUFFIX.search(posixpath.normpath(path.rstrip())[-_MAX_SUFFIX_CHARACTERS:].rstrip())
    return _PATHS[match.lastindex - 1][1] if match and match.lastindex else UNKNOWN_ROUTE


@lru_cache(maxsize=256)
def is_exact_route(method: str, raw_path: str) -> bool:
    """Whether a request can reach only the route that `find_route` returns.

    `raw_path` is relative to the server's root, and is not percent-decoded.
    """
    if method != "POST" or len(raw_path) > _MAX_SUFFIX_CHARACTERS:
        return False
    match = _EXACT_PATH.fullmatch(raw_path) and _SUFFIX.search(raw_path)
    return bool(match and _EXACT_PREFIX.fullmatch(raw_path, 0, match.start()))


def is_data_request(method: str, raw_path: str, query: str) -> bool:
    """Whether no model reads the request's body, so that it may pass unread."""
    if find_route(raw_path).kind != "data" or not is_exact_route(method, raw_path):
        return False
    # A server may match its routes against the query too, and `/cors-proxy` forwards to `url`.
    urls = [re.split("[?#]", url)[0] for url in parse_qs(query).get("url", ())]
    return all(find_route(target) is UNKNOWN_ROUTE for target in (f"?{query}", *urls))
