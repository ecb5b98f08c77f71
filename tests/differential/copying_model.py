"""A model server that plays a coding agent and copies its input exactly, which no small model does.

For each task it reads a file, lists the directory, writes a copy of the file, and quotes the file
in its answer. With no tools in the request it writes its calls as XML in its text, as Cline asks.
It stores the history of the Responses API, and records every string that it is sent.
"""

import json
import random
import re
import zlib
from collections import defaultdict

from special_token_guard.core.json_tree import map_strings
from support import echo_model
from support.servers import read_body, refuse_discovery

XML_RESULT_PREFIX = "[result]\n"
BUILDERS = echo_model.ROUTES | {
    "/v1/models/m:generateContent": echo_model.build_gemini_content,
    "/v1/models/m:streamGenerateContent": echo_model.build_gemini_content,
}


def split_randomly(text):
    """Cut `text` near every `&`, where escapes are, and seldom elsewhere."""
    rng = random.Random(zlib.crc32(text.encode()))
    ampersands = [match.start() for match in re.finditer(r"&|\\u0026", text)]
    cuts = {index + rng.randrange(12) for index in rng.sample(ampersands, min(12, len(ampersands)))}
    cuts = sorted(cut for cut in cuts | {len(text) // 2} if 0 < cut < len(text))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def iter_results(value):
    """Yield the text of each tool result in `value`, a history in any of the APIs."""
    match value:
        case list():
            for item in value:
                yield from iter_results(item)
        case (
            {"role": "tool", "content": str(text)}
            | {"type": "function_call_output", "output": str(text)}
            | {"type": "tool_result", "content": str(text)}
            | {"functionResponse": {"response": {"result": str(text)}}}
        ):
            yield text
        case {"role": "user", "content": str(text)} if text.startswith(XML_RESULT_PREFIX):
            yield text.removeprefix(XML_RESULT_PREFIX)
        case {"content": list(parts)} | {"parts": list(parts)}:
            yield from iter_results(parts)


def choose_output(history, has_tools):
    results = list(iter_results(history))
    tasks = re.findall(r"Copy the file (\d+)\.", json.dumps(history))
    step, path = len(results) - 3 * (len(tasks) - 1), tasks[-1]
    content = results[-step] if step else ""
    if step == 3:
        fence = "`" * (3 + max(map(len, re.findall("`+", content)), default=0))
        line = next(iter(re.findall(r"{[{%].*think.*", content)), "")  # a template's line
        return f"It has {line} on one line.\n\n{fence}jinja\n{content}\n{fence}\n", "", {}
    tool = ("read_file", "list_files", "write_to_file")[step]
    arguments = {"path": path} | ({"content": content} if step == 2 else {})
    if has_tools:
        return "One moment.", tool, arguments
    elements = "".join(f"<{key}>{value}</{key}>\n" for key, value in arguments.items())
    return f"One moment.\n\n<{tool}>\n{elements}</{tool}>", "", {}


class CopyingModel:
    def __init__(self):
        self.strings = set()
        self._stored_items = defaultdict(list)  # by the id of a response or a conversation
        self._response_count = 0

    async def __call__(self, scope, receive, send):
        if await refuse_discovery(scope, send):
            return
        request, path = json.loads(await read_body(receive)), scope["path"]
        map_strings(request, lambda text: self.strings.add(text) or text)
        history = request.get("messages") or request.get("contents") or request["input"]
        self._response_count += 1
        if path == "/v1/responses":
            conversation = request.get("conversation")
            history = (
                self._stored_items[conversation or request.get("previous_response_id")] + history
            )
            self._stored_items[conversation or f"r{self._response_count}"] = history
        text, tool, arguments = choose_output(history, bool(request.get("tools")))
        output = echo_model.Output(text, tool, arguments, split_randomly, str(self._response_count))
        stream = request.get("stream") or "stream" in path
        await echo_model.send_output(send, path, BUILDERS[path](output, stream))
