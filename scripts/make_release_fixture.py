#!/usr/bin/env python3
"""Records what a release stores, with its own binary, a real dsh and the scripted model.

Usage: make_release_fixture.py DSH_RELAY DSH FOLDER    (needs redis-server, redis-cli and zstd)

Run it in the release's checkout. FOLDER holds only every-key.toml. See docs/testing.md.
"""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
import time
import urllib.error
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from release_services import Json, Relay, Services, announced_url, encoded, redis_server, running, wait_until

REPOSITORY = Path(__file__).resolve().parent.parent
# The relay and dsh store absolute paths. This one is the same on every machine.
ROOT = Path("/tmp/dsh-relay-release")
DATA = ROOT / "data"
# What docs/deploy.md says to back up, without dsh's caches and credentials, and the archives that wait.
KEPT = ["workspaces", "files", "archives", "dsh-home/attachments"]
PUBLIC_URL = "https://relay.example"
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
TOKENS = """auth.tokens = [
    {name = "ann", token = "ann-secret"},
    {name = "admin", token = "admin-secret", role = "admin"},
]"""
IMAGE = (REPOSITORY / "tests/fixtures/images/dot.png").read_bytes()
NOTES = b"name,count\r\nZo\xeb,1\r\n"
# On either side of limits.inline_file_bytes below.
PRESENTED = {"small.txt": b"alpha\n", "large #1.bin": bytes(range(256))}


def tool(name: str, arguments: Json) -> str:
    return f"@tool {name} {json.dumps(arguments)}"


class Release:
    def __init__(self, program: str, model_url: str) -> None:
        self.program, self.model_url = program, model_url

    @contextmanager
    def serve(self, settings: Json) -> Iterator[Relay]:
        variables = {
            "DEEPSEEK_BASE_URL": self.model_url,
            "DEEPSEEK_API_KEY": "scripted",
            "DSH_TELEMETRY_DISABLED": "1",
        }
        for key, value in ({"server.port": 0, "log.level": "error"} | settings).items():
            name = "DSH_RELAY__" + key.replace(".", "__").upper()
            variables[name] = value if isinstance(value, str) else json.dumps(value)
        with running([self.program], ROOT, variables) as process:
            yield Relay(process)


class Users:
    """Uses the relay, and notes what it answers."""

    def __init__(self, relay: Relay, services: Services) -> None:
        self.relay, self.services = relay, services
        self.tasks: Json = {}

    def send(self, owner: str, name: str, state: str, prompt: str, *parts: Json, **fields: Any) -> Json:
        message = {"messageId": name, "role": "ROLE_USER", "parts": [*parts, {"text": prompt}]} | fields
        params = {"message": message, "configuration": {"returnImmediately": state == "SUBMITTED"}}
        task_id = self.relay.a2a(owner, "SendMessage", params)["task"]["id"]
        task = self.relay.a2a(owner, "GetTask", {"id": task_id})
        assert task["status"]["state"] == f"TASK_STATE_{state}", task
        self.tasks[name] = {"owner": owner, "message": message, "task": task, "pushConfigs": []}
        return task

    def push(self, name: str, receiver: str, version: str = "1.0") -> None:
        """The receiver at /push takes its notifications, and the one at /down leaves them waiting."""
        entry, path = self.tasks[name], f"/{receiver}/{name}"
        owner, task = entry["owner"], {"taskId": entry["task"]["id"]}
        config: Json = {"url": self.services.url + path, "token": f"token-of-{name}"}
        if version == "1.0":
            config["authentication"] = {"scheme": "Bearer", "credentials": f"key-of-{name}"}
            self.relay.a2a(owner, "CreateTaskPushNotificationConfig", task | config)
        else:
            params = task | {"pushNotificationConfig": config}
            self.relay.a2a(owner, "tasks/pushNotificationConfig/set", params, version)
        entry["pushConfigs"] = self.relay.a2a(owner, "ListTaskPushNotificationConfigs", task)["configs"]
        if receiver == "push":
            wait_until("it is told", lambda: '"status"' in json.dumps(self.services.pushes.get(path)))

    def work_without_a_token(self) -> None:
        context = self.send("", "anonymous-finished", "COMPLETED", "@count")["contextId"]
        self.send("", "anonymous-failed", "FAILED", "@fail 400", contextId=context)
        tools = DATA / "workspaces" / context / "tools"
        (tools / "empty").mkdir(parents=True)
        (tools / "résumé.sh").write_bytes(b"#!/bin/sh\r\n")
        (tools / "résumé.sh").chmod(0o750)
        (tools / "link").symlink_to("../a.txt")
        write = {"file_path": "a.txt", "content": "alpha"}
        self.send("", "anonymous-archived", "COMPLETED", tool("write", write), contextId=context)
        # Git would not keep these as they are, so only the archive has them.
        shutil.rmtree(tools)

        self.send("", "anonymous-named", "COMPLETED", "@count", contextId="chosen")
        guarded = write | {"sandbox_permissions": "danger-full-access", "justification": "a test"}
        self.send("", "anonymous-asking", "INPUT_REQUIRED", tool("write", guarded), contextId="chosen")
        self.send("", "anonymous-queued", "SUBMITTED", "@count", contextId="chosen")
        self.push("anonymous-queued", "push", "0.3")

    def add_tokens(self) -> None:
        """By a reload, since a restart would end the task that waits."""

        def needs_a_token() -> bool:
            try:
                self.relay.fetch("", "/metrics")
            except urllib.error.HTTPError as error:
                return error.code == 401
            return False

        (ROOT / "config.toml").write_text(TOKENS)
        self.relay.reload()
        wait_until("the tokens apply", needs_a_token)

    def work_as_ann(self) -> None:
        """Her context has the same id as one of the anonymous caller's."""

        def send(name: str, state: str, prompt: str, *parts: Json) -> Json:
            return self.send("ann", name, state, prompt, *parts, contextId="chosen")

        self.relay.headers["traceparent"] = f"00-{TRACE_ID}-b7ad6b7169203331-01"
        image = {"raw": encoded(IMAGE), "mediaType": "image/png", "filename": "dot.png"}
        notes = {"raw": encoded(NOTES), "mediaType": "text/csv", "filename": "notes.csv"}
        send("ann-attached", "COMPLETED", "@count", image, notes, {"data": {"exit": 0}})
        [workspace] = (DATA / "workspaces").glob("a2a.*")
        for name, content in PRESENTED.items():
            (workspace / name).write_bytes(content)
        self.relay.wait_for("admin", "archives_waiting", 0)

        # From here on, archives stay in the data folder.
        self.services.is_bucket_down = True
        files = [{"path": name, "description": "a result"} for name in PRESENTED]
        send("ann-presented", "COMPLETED", tool("present", {"files": files}))
        self.push("ann-presented", "push")
        question = {"id": "colour", "question": "Which colour?", "options": [{"label": "red"}]}
        calls = [tool("present", {"files": files[:1]}), tool("ask_user_question", {"questions": [question]})]
        send("ann-asking", "INPUT_REQUIRED", "\n".join(calls))
        self.push("ann-asking", "push")
        canceled = send("ann-canceled", "SUBMITTED", "@count never runs")
        self.tasks["ann-canceled"]["task"] = self.relay.a2a("ann", "CancelTask", {"id": canceled["id"]})
        send("ann-queued", "SUBMITTED", "@images", image, notes)
        self.push("ann-queued", "down")
        self.relay.headers.clear()

    def chat_as_ann(self) -> Json:
        def call(method: str, **request: Any) -> Any:
            return self.relay.gateway("ann", f"session/{method}", request)

        def events() -> list[Json]:
            end = call("projections", sessionId=session)["asOfSeq"]
            page = call("page", address={"kind": "session", "sessionId": session}, throughSeq=end)
            return [record["event"] for record in page["records"]]

        session, deleted = (call("create")["sessionId"] for _ in range(2))
        image = {"type": "image", "mediaType": "image/png", "data": encoded(IMAGE)}
        content = [{"type": "text", "text": "@count"}, image]
        call("prompt", sessionId=session, requestId="first", mode="queue", content=content)
        wait_until("the turn ends", lambda: any(event["type"] == "turn/end" for event in events()))
        call("delete", sessionId=deleted)
        prompt = next(event for event in events() if event["type"] == "user/message")
        attachment = prompt["data"]["content"][1]["attachment"]["attachmentId"]
        stored = call("attachment", sessionId=session, attachmentId=attachment)["data"]
        return {"session": session, "deleted": deleted, "attachmentId": attachment, "attachment": stored}


def use(release: Release, dsh: str, services: Services) -> Json:
    """Fills the data folder, and returns what the relay said that it holds."""
    settings = {
        "data_dir": str(DATA),
        "dsh.command": dsh,
        "server.public_url": PUBLIC_URL,
        "server.allow_private_urls": True,
        "limits.inline_file_bytes": 64,
        "tasks.gcs.bucket": "release",
        "tasks.gcs.endpoint": services.url,
        "tasks.gcs.archive_workspace": True,
        # Every span waits in relay.db, and an open turn is never given up on.
        "langfuse.base_url": f"{services.url}/down",
        "langfuse.public_key": "pk-lf-1",
        "langfuse.secret_key": "the-langfuse-key",
        "traces.abandon_after": "100y",
        "traces.max_payload_bytes": 512,
    }
    with release.serve(settings) as relay:
        users = Users(relay, services)
        users.work_without_a_token()
        users.add_tokens()
        users.work_as_ann()
        gateway = users.chat_as_ann()
        # dsh's titles, and the requests that its plugin captures, come after their turns.
        time.sleep(3)
        for sink in ["mirror", "traces"]:
            relay.wait_for("admin", f'sink_lag_events{{sink="{sink}"}}', 0)
        # A clean stop would end the tasks that wait for input. dsh follows within two seconds.
        relay.process.kill()
    time.sleep(3)
    services.is_bucket_down = False
    return {
        "root": str(ROOT),
        "publicUrl": PUBLIC_URL,
        "receiverUrl": services.url,
        "traceId": TRACE_ID,
        "tasks": users.tasks,
        "presented": {name: encoded(content) for name, content in PRESENTED.items()},
        "gateway": gateway,
    }


def keep_data(target: Path) -> None:
    for name in KEPT:
        shutil.copytree(DATA / name, target / name, copy_function=shutil.copyfile)
    for name in ["relay.db", "mirror.db"]:
        with closing(sqlite3.connect(DATA / name)) as database:
            # Folds the write-ahead log in, and drops the free pages.
            database.execute("VACUUM")
        shutil.copyfile(DATA / name, target / name)
    # Unpacked, since a test has to change the workspace's path in the first line.
    for log in DATA.glob("dsh-home/sessions/*/*/*.zstd"):
        plain = target / "dsh-home/sessions" / log.parent.name / log.stem
        plain.parent.mkdir(parents=True)
        plain.write_bytes(subprocess.check_output(["zstd", "--decompress", "--stdout", log]))


def publish(release: Release, data: Path, settings: Json) -> None:
    """A store that is new to the relay gets the tasks of relay.db."""
    folder = ROOT / "publishing"
    folder.mkdir()
    shutil.copyfile(data / "relay.db", folder / "relay.db")
    with release.serve({"data_dir": str(folder), "dsh.enabled": False} | settings) as relay:
        relay.wait_for("admin", "remote_store_up", 1)
        relay.wait_for("admin", "remote_store_lag_tasks", 0)
    shutil.rmtree(folder)


def keys_of(settings: Path) -> set[str]:
    """With their sections, and including those that are only shown in a comment."""
    keys, section = set(), ""
    for line in settings.read_text().splitlines():
        if heading := re.match(r"(?:# )?\[+([\w.-]+)\]", line):
            section = heading[1]
            keys.add(section)
        elif key := re.match(r"(?:# )?(\w+) = ", line):
            keys.add(f"{section}.{key[1]}")
    return keys


def keep_settings(program: str, folder: Path) -> None:
    shipped, full = REPOSITORY / "config.toml", folder / "every-key.toml"
    missing = keys_of(shipped) - keys_of(full)
    assert not missing, f"{full} lacks {sorted(missing)}"
    for settings in [shipped, full]:
        # This command loads the settings and contacts nothing.
        command = [program, "--config", str(settings), "hook", "--url", PUBLIC_URL]
        with running(command, ROOT, {"DSH_RELAY__DATA_DIR": "hooked"}) as process:
            assert process.wait() == 0, f"the release refuses {settings}"
    shutil.copyfile(shipped, folder / "config.toml")


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def record(release: Release, dsh: str, folder: Path) -> None:
    services, data = Services(), folder / "data"
    write_json(folder / "expected.json", use(release, dsh, services))
    keep_data(data)
    with redis_server(ROOT) as redis:
        for prefix, keep_content in [("shells", False), ("content", True)]:
            settings = {
                "tasks.keep_content": keep_content,
                "tasks.gcs.bucket": "release",
                "tasks.gcs.endpoint": services.url,
                "tasks.gcs.prefix": prefix,
                "tasks.redis.url": redis.url,
                "tasks.redis.key_prefix": prefix,
                # The index holds each task's end as a date. This is 100 years.
                "tasks.redis.ttl_seconds": 3_155_760_000,
            }
            for store in ["redis", "gcs"]:
                publish(release, data, settings | {"tasks.store": store})
        write_json(folder / "redis.json", redis.dump())
    write_json(folder / "gcs.json", [services.objects[name] for name in sorted(services.objects)])


def main(program: str, dsh: str, folder: Path) -> None:
    if [path.name for path in folder.iterdir()] != ["every-key.toml"]:
        sys.exit(f"{folder} must hold every-key.toml and nothing else; a fixture is never made again")
    ROOT.mkdir(mode=0o700)
    try:
        keep_settings(program, folder)
        with running([program, "scripted-model"], ROOT, {}) as model:
            record(Release(program, announced_url(model)), dsh, folder)
    finally:
        shutil.rmtree(ROOT)
    own_paths = [program, dsh, str(REPOSITORY), f"{Path.home()}/"]
    for file in filter(Path.is_file, folder.rglob("*")):
        assert not any(path.encode() in file.read_bytes() for path in own_paths), f"{file} has a local path"


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    relay_path, dsh_path, fixture = (Path(argument).absolute() for argument in sys.argv[1:])
    main(str(relay_path), str(dsh_path), fixture)
