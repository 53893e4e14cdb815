"""The official OpenAI client and LiteLLM, each streamed and not. Usage: chat.py URL GUARDED_WRITES

GUARDED_WRITES is a JSON list of four prompts that need an approval.
"""

import functools
import itertools
import json
import sys

import litellm
import openai

litellm.suppress_debug_info = True
url, guarded_writes = sys.argv[1], json.loads(sys.argv[2])
client = openai.OpenAI(base_url=url, api_key="ann-secret")
official = functools.partial(client.chat.completions.create, model="default")
through_litellm = functools.partial(
    litellm.completion, model="openai/default", api_base=url, api_key="ann-secret"
)


def turn(complete, stream, messages, prompt):
    """Adds the prompt and its answer to the messages. Returns the answer, its reasoning and the usage."""
    messages.append({"role": "user", "content": prompt})
    if not stream:
        completion = complete(messages=messages)
        message = completion.choices[0].message
        messages.append(message)
        return message.content, getattr(message, "reasoning_content", ""), completion.usage
    chunks = list(complete(messages=messages, stream=True, stream_options={"include_usage": True}))
    deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
    answer, reasoning = (
        "".join(getattr(delta, key, None) or "" for delta in deltas)
        for key in ("content", "reasoning_content")
    )
    messages.append({"role": "assistant", "content": answer})
    return answer, reasoning, chunks[-1].usage


def raised(complete, stream, prompt, **options):
    try:
        turn(functools.partial(complete, **options), stream, [], prompt)
    except openai.APIError as error:
        return str(error)
    raise AssertionError(f"{prompt} has an answer")


assert [model.id for model in client.models.list()] == [client.models.retrieve("default").id]
for complete, stream in itertools.product([official, through_litellm], [False, True]):
    say = functools.partial(turn, complete, stream, [{"role": "system", "content": "Be brief."}])
    answer, _, usage = say("@count")
    assert (answer, usage.total_tokens) == ("prompts seen: 1", 127), (answer, usage)
    assert say(guarded_writes.pop())[0].startswith("The agent asks to run write")
    assert say("allow")[0].startswith("tool said: ")
    assert say("@think")[:2] == ("thought done", "pondering deeply")
    # A new context would echo the history too.
    assert say("hi")[0] == "echo: hi"
    assert "scripted 400" in raised(complete, stream, "@fail 400")
    assert "must be 1" in raised(complete, stream, "hi", n=2)
print("passed")
