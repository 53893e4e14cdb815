"""The official Python client for MCP. Usage: client.py URL REVISION GUARDED_WRITE COLOUR_QUESTION"""

import asyncio
import sys

from mcp import Client
from mcp.client.oauth import BearerAuth
from mcp.types import ElicitResult

forms = []


async def fill_in(_context, form):
    forms.append(form.message)
    is_approval = "decision" in form.requested_schema["properties"]
    return ElicitResult(action="accept", content={"decision": "allow"} if is_approval else {"colour": "blue"})


async def main(url, revision, guarded_write, colour_question):
    mode = "legacy" if revision == "2025-11-25" else "auto"
    async with Client(url, mode=mode, auth=BearerAuth("ann-secret"), elicitation_callback=fill_in) as client:
        assert client.protocol_version == revision, client.protocol_version
        assert (await client.list_tools()).tools[0].name == "ask"
        first = await client.call_tool("ask", {"prompt": "@count"})
        assert first.content[0].text == "prompts seen: 1", first
        assert first.structured_content["usage"]["outputTokens"] == 7

        async def ask(prompt, **options):
            arguments = {"prompt": prompt, "contextId": first.structured_content["contextId"]}
            return (await client.call_tool("ask", arguments, **options)).content[0].text

        assert await ask("@count") == "prompts seen: 2"
        assert (await ask(guarded_write)).startswith("tool said: ")
        assert '"selected":["blue"]' in await ask(colour_question)
        assert len(forms) == 2 and "asks to run write" in forms[0] and "Which colour?" in forms[1], forms

        reports = asyncio.Queue()

        async def on_progress(_progress, _total, message):
            await reports.put(message)

        call = asyncio.create_task(ask("@stream 100000 20", progress_callback=on_progress))
        task_id = (await reports.get()).removeprefix("task ").split(":")[0]
        call.cancel()
        await asyncio.wait([call])
        ended = await client.call_tool("wait", {"taskId": task_id})
        assert ended.is_error and ended.structured_content["state"] == "canceled", ended
    print("passed")


asyncio.run(main(*sys.argv[1:]))
