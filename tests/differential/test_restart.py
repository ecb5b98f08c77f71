"""With history on the server, a new proxy process restores what an earlier one escaped."""

import json

import pytest

from differential.copying_model import CopyingModel
from special_token_guard import scan
from support.clients import make_openai_client
from support.servers import FILE, run_stg_proxy_process, serve_app

pytestmark = pytest.mark.heavy

CONTENT = f"{FILE}\n<think>\n<s> &lt;s&gt; &lt;|im_end|&gt; &#0060;s&#0062;\n"
TOOLS = [{"type": "function", "name": "read_file", "parameters": {}}]
TURNS = [
    {"role": "user", "content": "Copy the file 1."},
    {"type": "function_call_output", "call_id": "a", "output": CONTENT},
    {"type": "function_call_output", "call_id": "b", "output": "src/"},
    {"type": "function_call_output", "call_id": "c", "output": "Written."},
]


def create_response(client, stream, **parameters):
    result = client.responses.create(model="m", tools=TOOLS, stream=stream, **parameters)
    return list(result)[-1].response if stream else result


def test_stored_history_is_restored_after_the_proxy_is_killed(tmp_path):
    model, process_ids = CopyingModel(), set()
    # One conversation is chained by response ids, and the other is streamed and has its own id.
    chained, streamed = [], []
    with serve_app(model) as upstream_url:
        for index, item in enumerate(TURNS):
            with run_stg_proxy_process(upstream_url, tmp_path / f"{index}.log") as (url, process):
                with make_openai_client(url) as client:
                    previous_id = chained[-1].id if chained else None
                    chained.append(
                        create_response(
                            client, False, input=[item], previous_response_id=previous_id
                        )
                    )
                    streamed.append(create_response(client, True, input=[item], conversation="c1"))
                process_ids.add(process.pid)
                process.kill()
                process.wait()
    assert len(process_ids) == len(TURNS)
    for responses in chained, streamed:
        assert json.loads(responses[2].output[1].arguments)["content"] == CONTENT
        assert f"jinja\n{CONTENT}\n" in responses[3].output_text
    assert all(scan(text).clean for text in model.strings)
