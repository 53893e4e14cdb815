"""The relay and the services around it, for make_release_fixture.py. All are on loopback."""

import base64
import json
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]

HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.05)


def encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()


@contextmanager
def running(command: list[str], folder: Path, variables: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
    """The program sees none of the developer's variables but PATH, and `folder` is its home."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "TZ": "UTC"} | variables
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def announced_url(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    words = process.stdout.readline().split()
    assert words, f"{process.args!r} did not start"
    return str(words[-1])


class Relay:
    """A client of a running relay. The owner "" has no token, and any other has NAME-secret."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.url = announced_url(process)
        self.headers: dict[str, str] = {}

    def fetch(self, owner: str, path: str, body: Json | None = None, version: str = "1.0") -> bytes:
        headers = {"content-type": "application/json", "a2a-version": version} | self.headers
        if owner:
            headers["authorization"] = f"Bearer {owner}-secret"
        data = None if body is None else json.dumps(body).encode()
        with HTTP.open(urllib.request.Request(self.url + path, data, headers), timeout=90) as response:
            return bytes(response.read())

    def a2a(self, owner: str, method: str, params: Json, version: str = "1.0") -> Json:
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = json.loads(self.fetch(owner, "/a2a", body, version))
        assert "result" in response, response
        return dict(response["result"])

    def gateway(self, owner: str, method: str, request: Json) -> Any:
        payload = {"args": {"request": request}}
        body = {"type": "client-request", "rpcId": "1", "method": method, "payload": payload}
        result = json.loads(self.fetch(owner, f"/dsh/api/{method}", body))["result"]
        assert result["ok"], result
        return result.get("value")

    def wait_for(self, owner: str, metric: str, value: int) -> None:
        line = f"dsh_relay_{metric} {value}".encode()
        wait_until(line.decode(), lambda: line in self.fetch(owner, "/metrics").splitlines())

    def reload(self) -> None:
        self.process.send_signal(signal.SIGHUP)


class Services(ThreadingHTTPServer):
    """A GCS bucket that takes uploads, a push receiver, and at /down a service that never works."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_bucket_down = False
        self.objects: dict[str, Json] = {}
        self.pushes: dict[str, list[Json]] = {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def store(self, description: Json, content: bytes) -> Json:
        self.objects[description["name"]] = description | {"content": encoded(content)}
        return description | {"generation": "1"}


class Handler(BaseHTTPRequestHandler):
    server: Services

    def do_POST(self) -> None:
        services, url = self.server, urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if url.path.startswith("/push/"):
            services.pushes.setdefault(url.path, []).append(json.loads(body))
            self.answer(200, {})
        elif url.path.startswith("/down/") or services.is_bucket_down:
            self.answer(503, {})
        elif query.get("uploadType") == "multipart":
            boundary = b"\r\n--" + self.headers["content-type"].split("boundary=")[1].encode()
            description, content = (part.split(b"\r\n\r\n", 1)[1] for part in body.split(boundary)[:2])
            self.answer(200, services.store(json.loads(description), content))
        elif query.get("uploadType") == "resumable":
            self.answer(200, {}, location=f"{services.url}/?{urllib.parse.urlencode({'upload': body})}")
        elif "upload" in query:
            self.answer(200, services.store(json.loads(query["upload"]), body))
        elif (name := urllib.parse.unquote(url.path.partition("/o/")[2])) in services.objects:
            # No workspace is restored and no task is fetched, so nobody asks for the content.
            self.answer(200, services.objects[name] | {"generation": "1"})
        else:
            self.answer(404, {})

    do_GET = do_PUT = do_POST

    def answer(self, status: int, body: Json, location: str = "") -> None:
        self.send_response(status)
        if location:
            self.send_header("location", location)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Redis:
    def __init__(self, port: int) -> None:
        self.port = port
        self.url = f"redis://127.0.0.1:{port}"

    def run(self, *words: str) -> list[str]:
        command = ["redis-cli", "-p", str(self.port), "--raw", *words]
        return subprocess.run(command, check=False, capture_output=True, text=True).stdout.split("\n")[:-1]

    def dump(self) -> list[list[str]]:
        """The commands that make every key again, with the time that it has left."""
        commands = []
        for key in sorted(self.run("KEYS", "*")):
            match self.run("TYPE", key):
                case ["string"]:
                    commands.append(["SET", key, "\n".join(self.run("GET", key))])
                case ["hash"]:
                    commands.append(["HSET", key, *self.run("HGETALL", key)])
                case ["zset"]:
                    flat = self.run("ZRANGE", key, "0", "-1", "WITHSCORES")
                    pairs = zip(flat[1::2], flat[::2], strict=True)
                    commands.append(["ZADD", key, *(word for pair in pairs for word in pair)])
                case other:
                    raise ValueError(f"{key} has the type {other}")
            if (life := self.run("TTL", key)) != ["-1"]:
                commands.append(["EXPIRE", key, *life])
        return commands


@contextmanager
def redis_server(folder: Path) -> Iterator[Redis]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        redis = Redis(probe.getsockname()[1])
    options = ["--bind", "127.0.0.1", "--port", str(redis.port), "--save", "", "--logfile", "redis.log"]
    with running(["redis-server", *options], folder, {}):
        wait_until("Redis answers", lambda: redis.run("PING") == ["PONG"])
        yield redis
