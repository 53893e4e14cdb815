"""Serves the repositories in its folder over https, through git's own backend.

Usage: server.py TOKEN. The first name of a path says how: public, private, moved, stalled or indiscreet.
It appends the size of each answer to the file `sent`.
"""

import base64
import os
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        _, kind, rest = self.path.split("/", 2)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        login = self.headers.get("Authorization", "").removeprefix("Basic ")
        token = base64.b64decode(login).decode().partition(":")[2]
        if kind == "stalled":
            threading.Event().wait()
        elif kind == "moved":
            self.answer(301, {"Location": f"/public/{rest}"})
        elif kind == "indiscreet":
            self.answer(500, {"Content-Type": "text/plain"}, f"no use for {token} or {login}\n".encode())
        elif kind == "private" and token != sys.argv[1]:
            self.answer(401, {"WWW-Authenticate": 'Basic realm="git"'})
        else:
            self.ask_git(rest, body)

    do_POST = do_GET

    def ask_git(self, rest, body):
        path, _, query = rest.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": os.getcwd(),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "PATH_INFO": f"/{path}",
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        ran = subprocess.run(
            ["git", "http-backend"], input=body, env=variables, capture_output=True, check=False
        )
        head, _, content = ran.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        with open("sent", "a") as sent:
            print(len(content), file=sent)
        self.answer(int(headers.pop("Status", "200").split()[0]), headers, content)

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert.pem", "key.pem")
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
print("port", server.server_port, flush=True)
server.serve_forever()
