"""Call each API with its official SDK. Each `call_` function returns the text and tool argument.

`wrap` is applied to the SDK's client.
"""

import json


def keep_unguarded(client):
    return client


def _make_messages(text):
    return [{"role": "user", "content": text}]


def make_openai_client(url):
    import openai

    return openai.OpenAI(base_url=f"{url}/v1", api_key="sk-secret", max_retries=0)


def call_openai_chat(url, text, stream, model="m", wrap=keep_unguarded):
    with wrap(make_openai_client(url)) as client:
        if stream:
            with client.chat.completions.stream(
                model=model, messages=_make_messages(text)
            ) as chunks:
                response = chunks.get_final_completion()
        else:
            response = client.chat.completions.create(model=model, messages=_make_messages(text))
    message = response.choices[0].message
    return message.content, json.loads(message.tool_calls[0].function.arguments)["text"]


def call_openai_responses(url, text, stream, model="m", wrap=keep_unguarded):
    with wrap(make_openai_client(url)) as client:
        response = client.responses.create(model=model, input=text, stream=stream)
        if stream:
            events = list(response)
            response = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            for event_type, full_text in [
                ("response.output_text", response.output_text),
                ("response.function_call_arguments", response.output[1].arguments),
            ]:
                *deltas, done = (event for event in events if event.type.startswith(event_type))
                assert "".join(event.delta for event in deltas) == full_text
                assert full_text in done.to_dict().values()
    return response.output_text, json.loads(response.output[1].arguments)["text"]


def call_anthropic_messages(url, text, stream, model="m", wrap=keep_unguarded):
    import anthropic

    request = {"model": model, "max_tokens": 9, "messages": _make_messages(text)}
    with wrap(anthropic.Anthropic(base_url=url, api_key="sk-secret", max_retries=0)) as client:
        if stream:
            with client.messages.stream(**request) as events:
                response = events.get_final_message()
        else:
            response = client.messages.create(**request)
    return response.content[0].text, response.content[1].input["text"]


def call_ollama_chat(url, text, stream, wrap=keep_unguarded):
    import ollama

    with wrap(ollama.Client(url)) as client:
        response = client.chat("m", _make_messages(text), stream=stream)
        messages = [part.message for part in (response if stream else [response])]
    (call,) = (call for message in messages for call in message.tool_calls or ())
    return "".join(message.content or "" for message in messages), call.function.arguments["text"]


def call_ollama_generate(url, text, stream, wrap=keep_unguarded):
    import ollama

    with wrap(ollama.Client(url)) as client:
        response = client.generate("m", text, stream=stream)
        full_text = "".join(part.response for part in (response if stream else [response]))
    return full_text, full_text


ALL_CALLS = [
    call_openai_chat,
    call_openai_responses,
    call_anthropic_messages,
    call_ollama_chat,
    call_ollama_generate,
]
