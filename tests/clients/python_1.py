"""The official Python client for A2A 1.0, held to one binding. Usage: python_1.py URL PUSH_URL BINDING"""

import asyncio
import sys
import uuid

import grpc
from a2a.client import ClientConfig, create_client
from a2a.types import (
    CancelTaskRequest,
    DeleteTaskPushNotificationConfigRequest,
    GetExtendedAgentCardRequest,
    GetTaskPushNotificationConfigRequest,
    GetTaskRequest,
    ListTaskPushNotificationConfigsRequest,
    ListTasksRequest,
    Message,
    Part,
    Role,
    SendMessageRequest,
    SubscribeToTaskRequest,
    TaskPushNotificationConfig,
    TaskState,
)
from a2a.utils.errors import TaskNotFoundError


def request(text):
    message = Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text=text)])
    return SendMessageRequest(message=message)


async def main(url, push_url, binding):
    settings = {"supported_protocol_bindings": [binding], "grpc_channel_factory": grpc.aio.insecure_channel}
    client = await create_client(url, ClientConfig(**settings))
    assert (await client.get_extended_agent_card(GetExtendedAgentCardRequest())).name == "dsh"
    blocking = await create_client(url, ClientConfig(**settings, streaming=False))
    assert (await anext(blocking.send_message(request("hi")))).task.artifacts[0].parts[0].text == "echo: hi"

    # The pause is longer than the client's read timeout.
    events = [event async for event in client.send_message(request("@stream 2 5500"))]
    chunks = [e.artifact_update.artifact.parts[0].text for e in events if e.HasField("artifact_update")]
    assert "".join(chunks) == "w0 w1 ", chunks
    assert events[-1].status_update.status.state == TaskState.TASK_STATE_COMPLETED
    task = await client.get_task(GetTaskRequest(id=events[0].task.id))
    assert task.artifacts[0].parts[0].text == "w0 w1 "
    listed = await client.list_tasks(ListTasksRequest(context_id=task.context_id))
    assert [found.id for found in listed.tasks] == [task.id]

    config = TaskPushNotificationConfig(task_id=task.id, id="p", url=push_url, token="t")
    assert await client.create_task_push_notification_config(config) == config
    named = {"task_id": task.id, "id": "p"}
    assert (
        await client.get_task_push_notification_config(GetTaskPushNotificationConfigRequest(**named))
        == config
    )
    of_task = ListTaskPushNotificationConfigsRequest(task_id=task.id)
    assert list((await client.list_task_push_notification_configs(of_task)).configs) == [config]

    stream = client.send_message(request("@stream 100000 50"))
    running = (await anext(stream)).task
    subscription = client.subscribe(SubscribeToTaskRequest(id=running.id))
    assert (await anext(subscription)).task.id == running.id
    canceled = await client.cancel_task(CancelTaskRequest(id=running.id))
    assert canceled.status.state == TaskState.TASK_STATE_CANCELED
    for rest in (stream, subscription):
        assert [e async for e in rest][-1].status_update.status.state == TaskState.TASK_STATE_CANCELED

    await client.delete_task_push_notification_config(DeleteTaskPushNotificationConfigRequest(**named))
    assert not (await client.list_task_push_notification_configs(of_task)).configs

    try:
        await client.get_task(GetTaskRequest(id="absent"))
    except TaskNotFoundError:
        print("passed")


asyncio.run(main(*sys.argv[1:]))
