"""Coding agents on real SDKs. Each `run_` function does `tasks` in one conversation.

It returns every text that the model showed the user, and its tools write into a `Workspace`.
"""

import asyncio
import json
import re
from functools import partial

from differential.copying_model import XML_RESULT_PREFIX
from support.clients import make_openai_client

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOL_NAMES = ("read_file", "list_files", "write_to_file")
OPENAI_TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in TOOL_NAMES
]


class Workspace:
    """The tools. A path is an index into `contents`, and its copy goes into `output_directory`."""

    def __init__(self, contents, output_directory):
        output_directory.mkdir()

        def read_file(path: str) -> str:
            return contents[int(path)]

        def list_files(path: str) -> str:
            return "src/ tests/"

        def write_to_file(path: str, content: str) -> str:
            (output_directory / path).write_bytes(content.encode())
            return "Written."

        self.tools = [read_file, list_files, write_to_file]

    def call_tool(self, name, arguments):
        return self.tools[TOOL_NAMES.index(name)](**arguments)


def run_agent_loop(tasks, run_step):
    """`run_step(history)` appends a turn and its tool results, and returns the turn's text."""
    history, texts = [], []
    for task in tasks:
        history.append({"role": "user", "content": task})
        texts += [run_step(history) for _ in range(len(TOOL_NAMES) + 1)]
    return texts


def create_completion(client, stream, **request):
    if not stream:
        return client.chat.completions.create(model="m", **request).choices[0].message
    with client.chat.completions.stream(model="m", **request) as chunks:
        return chunks.get_final_completion().choices[0].message


def run_openai(url, workspace, tasks, stream, wrap):
    def run_step(history):
        message = create_completion(client, stream, messages=history, tools=OPENAI_TOOLS)
        history.append(message.to_dict())
        for call in message.tool_calls or ():
            result = workspace.call_tool(call.function.name, json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return message.content

    with wrap(make_openai_client(url)) as client:
        return run_agent_loop(tasks, run_step)


def run_xml_in_text(url, workspace, tasks, stream, wrap, result_role):
    def run_step(history):
        text = create_completion(client, stream, messages=history).content
        history.append({"role": "assistant", "content": text})
        pattern = r"One moment.\n\n<(\w+)>\n<path>(\d+)</path>\n(?:<content>(.*)</content>\n)?</\1>"
        if call := re.fullmatch(pattern, text, re.DOTALL):
            arguments = {"path": call[2]} | ({} if call[3] is None else {"content": call[3]})
            prefix = XML_RESULT_PREFIX if result_role == "user" else ""
            result = prefix + workspace.call_tool(call[1], arguments)
            history.append({"role": result_role, "content": result})
        return text

    with wrap(make_openai_client(url)) as client:
        return run_agent_loop(tasks, run_step)


def run_anthropic(url, workspace, tasks, stream, wrap):
    import anthropic

    def run_step(history):
        tools = [{"name": name, "input_schema": SCHEMA} for name in TOOL_NAMES]
        request = {"model": "m", "max_tokens": 9, "messages": history, "tools": tools}
        if stream:
            with client.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**request)
        history.append({"role": "assistant", "content": message.content})
        for call in message.content[1:]:
            result = workspace.call_tool(call.name, call.input)
            block = {"type": "tool_result", "tool_use_id": call.id, "content": result}
            history.append({"role": "user", "content": [block]})
        return message.content[0].text

    with wrap(anthropic.Anthropic(base_url=url, api_key="key", max_retries=0)) as client:
        return run_agent_loop(tasks, run_step)


def run_ollama(url, workspace, tasks, stream, wrap):
    import ollama

    def run_step(history):
        response = client.chat("m", history, tools=OPENAI_TOOLS, stream=stream)
        messages = [part.message for part in (response if stream else [response])]
        text = "".join(message.content or "" for message in messages)
        calls = [call for message in messages for call in message.tool_calls or ()]
        history.append({"role": "assistant", "content": text, "tool_calls": calls})
        for call in calls:
            result = workspace.call_tool(call.function.name, call.function.arguments)
            history.append({"role": "tool", "content": result})
        return text

    with wrap(ollama.Client(url)) as client:
        return run_agent_loop(tasks, run_step)


def run_google_genai(url, workspace, tasks, stream, wrap):
    import httpx
    from google import genai

    with httpx.Client() as http_client:
        options = {"base_url": url, "api_version": "v1", "httpx_client": wrap(http_client)}
        client = genai.Client(api_key="key", http_options=options)
        chat = client.chats.create(model="m", config={"tools": workspace.tools})
        for task in tasks:
            list(chat.send_message_stream(task)) if stream else chat.send_message(task)
        turns = [turn for turn in chat.get_history() if turn.role == "model"]
    return ["".join(part.text or "" for turn in turns for part in turn.parts)]


def run_openai_agents(url, workspace, tasks, stream, wrap, history):
    """`history` is "client", "previous_response_id" or "conversation"."""
    import agents
    import openai

    async def run_tasks():
        texts, items, options = [], [], {}
        if history == "conversation":
            options = {"conversation_id": f"conv_{id(workspace)}_{tasks[0]}"}
        elif history == "previous_response_id":
            options = {"auto_previous_response_id": True}
        async with wrap(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key")) as client:
            tools = list(map(agents.function_tool, workspace.tools))
            agent = agents.Agent(
                "coder", model=agents.OpenAIResponsesModel("m", client), tools=tools
            )
            for task in tasks:
                arguments = agent, [*items, {"role": "user", "content": task}]
                if stream:
                    result = agents.Runner.run_streamed(*arguments, **options)
                    async for _ in result.stream_events():
                        pass
                else:
                    result = await agents.Runner.run(*arguments, **options)
                texts.append(result.final_output)
                if history == "client":
                    items = result.to_input_list()
                elif history == "previous_response_id":
                    options["previous_response_id"] = result.last_response_id
        return texts

    agents.set_tracing_disabled(True)  # It would upload traces.
    return asyncio.run(run_tasks())


AGENTS = {
    "openai": run_openai,
    "anthropic": run_anthropic,
    "ollama": run_ollama,
    "google-genai": run_google_genai,
    **{f"xml-{role}": partial(run_xml_in_text, result_role=role) for role in ("user", "tool")},
    **{
        f"agents-{history}": partial(run_openai_agents, history=history)
        for history in ("client", "previous_response_id", "conversation")
    },
}
