"""The official Python client for A2A 1.0, with its default settings. Usage: python_1.py URL"""

import asyncio
import sys
import uuid

from a2a.client import create_client
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Message,
    Part,
    Role,
    SendMessageRequest,
    SubscribeToTaskRequest,
    TaskState,
)
from a2a.utils.errors import TaskNotFoundError


def request(text):
    message = Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text=text)])
    return SendMessageRequest(message=message)


async def main(url):
    client = await create_client(url)

    # The pause is longer than the client's read timeout.
    events = [event async for event in client.send_message(request("@stream 2 5500"))]
    chunks = [e.artifact_update.artifact.parts[0].text for e in events if e.HasField("artifact_update")]
    assert "".join(chunks) == "w0 w1 ", chunks
    assert events[-1].status_update.status.state == TaskState.TASK_STATE_COMPLETED
    task = await client.get_task(GetTaskRequest(id=events[0].task.id))
    assert task.artifacts[0].parts[0].text == "w0 w1 "
    listed = await client.list_tasks(ListTasksRequest(context_id=task.context_id))
    assert [found.id for found in listed.tasks] == [task.id]

    stream = client.send_message(request("@stream 100000 50"))
    running = (await anext(stream)).task
    subscription = client.subscribe(SubscribeToTaskRequest(id=running.id))
    assert (await anext(subscription)).task.id == running.id
    canceled = await client.cancel_task(CancelTaskRequest(id=running.id))
    assert canceled.status.state == TaskState.TASK_STATE_CANCELED
    for rest in (stream, subscription):
        assert [e async for e in rest][-1].status_update.status.state == TaskState.TASK_STATE_CANCELED

    try:
        await client.get_task(GetTaskRequest(id="absent"))
    except TaskNotFoundError:
        print("passed")


asyncio.run(main(sys.argv[1]))
