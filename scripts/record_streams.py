#!/usr/bin/env python3
"""Records the follow streams in tests/fixtures/streams from a real dsh and the scripted model.

Usage: record_streams.py DSH DSH_RELAY    (the two programs; needs the websockets package)

Each line of a recording is one item of `session/follow`. Run it when the supported dsh changes.
"""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from websockets.sync.client import connect

Json = dict[str, Any]

FOLDER = Path(__file__).parent.parent / "tests/fixtures/streams"
# The tests put their own task's request id in its place.
REQUEST_ID = "REQUEST"
CHILD = json.dumps({"description": "Helper", "prompt": "@stream 5 100"})
GOAL = json.dumps({"objective": "@stream 3", "max_goal_rounds": 2})
WRITE = json.dumps({"file_path": "a.txt", "content": "alpha"})
# Each prompt, and the number of turns that it leads to.
SCENARIOS = {
    "think": ("@think", 1),
    "retry": ("@flaky", 1),
    "error": ("@fail 400", 1),
    "odd-text": ("@oddtext", 1),
    "tools": (f'@tool write {WRITE}\n@tool read {{"file_path": "missing.txt"}}', 1),
    "subagent": (f"@tool subagent {CHILD}", 2),
    "goal": (f"@tool create_goal {GOAL}", 3),
}
# dsh's own prompts and tool schemas are long, and nothing here reads them.
EMPTIED = {"system/message", "request/header", "session/title-llm-request"}


@contextmanager
def started(command: list[str], environment: dict[str, str]) -> Iterator[str]:
    """Runs a server, and gives the URL at the end of its first line."""
    environment = os.environ | environment
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


class Dsh:
    def __init__(self, url: str) -> None:
        cookies = urllib.request.HTTPCookieProcessor()
        self.http = urllib.request.build_opener(urllib.request.ProxyHandler({}), cookies)
        self.http.open(url)
        self.api = url.split("/?")[0] + "/api/"
        self.cookie = "; ".join(f"{cookie.name}={cookie.value}" for cookie in cookies.cookiejar)

    def call(self, method: str, request: Json) -> None:
        payload = {"args": {"request": request}}
        body = {"type": "client-request", "rpcId": "1", "method": method, "payload": payload}
        headers = {"content-type": "application/json"}
        call = urllib.request.Request(self.api + method, json.dumps(body).encode(), headers)
        result = json.load(self.http.open(call))["result"]
        assert result["ok"], result

    def record(self, session: str, cwd: str, prompt: str, turns: int) -> Iterator[Json]:
        self.call("session/create", {"sessionId": session, "cwd": cwd})
        mux = self.api.replace("http", "ws", 1) + "remote.mux"
        with connect(mux, additional_headers={"Cookie": self.cookie}, proxy=None) as socket:
            follow = {"address": {"kind": "session", "sessionId": session}, "assistantStream": True}
            frame = {"type": "open", "streamId": "1", "endpoint": "session/follow"}
            socket.send(json.dumps(frame | {"payload": {"args": {"request": follow}}}))
            yield json.loads(socket.recv())["value"]
            content = [{"type": "text", "text": prompt}]
            message = {"requestId": REQUEST_ID, "mode": "queue", "content": content}
            self.call("session/prompt", message | {"sessionId": session})
            while True:
                try:
                    item = json.loads(socket.recv(timeout=60 if turns else 1))["value"]
                except TimeoutError:
                    assert turns == 0
                    return
                event = item.get("event", {})
                turns -= event.get("type") == "turn/end"
                if event.get("type") in EMPTIED:
                    event["data"] = {}
                elif event.get("type") == "user/message" and "context" in event["data"]["source"]["kind"]:
                    event["data"]["content"] = [{"type": "text", "text": "(context)"}]
                    event["data"]["source"] = {"kind": event["data"]["source"]["kind"]}
                yield item


def main(dsh_program: str, relay_program: str) -> None:
    with tempfile.TemporaryDirectory() as home, started([relay_program, "scripted-model"], {}) as model:
        environment = {
            "DSH_HOME": home,
            "DEEPSEEK_BASE_URL": model,
            "DEEPSEEK_API_KEY": "scripted",
            "DSH_TELEMETRY_DISABLED": "1",
        }
        command = [dsh_program, "--profile", "web", "--no-open", "--port", "0"]
        with started(command, environment) as url:
            dsh = Dsh(url)
            for name, (prompt, turns) in SCENARIOS.items():
                items = dsh.record(name, f"{home}/{name}", prompt, turns)
                lines = "".join(json.dumps(item, separators=(",", ":")) + "\n" for item in items)
                (FOLDER / f"{name}.jsonl").write_text(lines.replace(home, "/workspaces"))


if __name__ == "__main__":
    main(*sys.argv[1:])
