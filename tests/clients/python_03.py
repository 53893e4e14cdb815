"""The official Python client for A2A 0.3, with its default settings. Usage: python_03.py URL PUSH_URL"""

import asyncio
import sys

from a2a.client import ClientFactory, create_text_message_object
from a2a.client.errors import A2AClientJSONRPCError
from a2a.types import (
    GetTaskPushNotificationConfigParams,
    TaskIdParams,
    TaskPushNotificationConfig,
    TaskQueryParams,
    TaskState,
)


def answer(task):
    return "".join(part.root.text for part in task.artifacts[0].parts)


async def main(url, push_url):
    client = await ClientFactory.connect(url)

    # The pause is longer than the client's read timeout.
    stream = client.send_message(create_text_message_object(content="@stream 2 5500"))
    task, last = [event async for event in stream][-1]
    assert (answer(task), last.status.state, last.final) == ("w0 w1 ", TaskState.completed, True)
    assert answer(await client.get_task(TaskQueryParams(id=task.id))) == "w0 w1 "

    config = TaskPushNotificationConfig(
        task_id=task.id, push_notification_config={"id": "p", "url": push_url}
    )
    assert await client.set_task_callback(config) == config
    assert await client.get_task_callback(GetTaskPushNotificationConfigParams(id=task.id)) == config

    stream = client.send_message(create_text_message_object(content="@stream 100000 50"))
    running, _ = await anext(stream)
    canceled = await client.cancel_task(TaskIdParams(id=running.id))
    assert canceled.status.state == TaskState.canceled
    assert [event async for event in stream][-1][1].status.state == TaskState.canceled

    try:
        await anext(client.resubscribe(TaskIdParams(id="absent")))
    except A2AClientJSONRPCError as refused:
        assert refused.error.code == -32001
        print("passed")


asyncio.run(main(*sys.argv[1:3]))
