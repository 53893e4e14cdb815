"""Arize Phoenix on loopback. Usage: serve_phoenix.py PORT FOLDER"""

import os
import sys

os.environ.update(
    PHOENIX_HOST="127.0.0.1",
    PHOENIX_PORT=sys.argv[1],
    PHOENIX_WORKING_DIR=sys.argv[2],
    PHOENIX_ALLOW_EXTERNAL_RESOURCES="false",
    PHOENIX_ALLOWED_SANDBOX_PROVIDERS="NONE",
    PHOENIX_DISABLE_AGENT_ASSISTANT="true",
    PHOENIX_ENABLE_MCP_SERVER="false",
    PHOENIX_TELEMETRY_ENABLED="false",
)


async def stay_off(_server):
    pass


def main():
    # It reads its settings when it is imported.
    from phoenix.server.grpc_server import GrpcServer
    from phoenix.server.main import main as run

    # Its gRPC port would bind every interface, whatever the host.
    GrpcServer.__aenter__ = stay_off
    sys.argv[1:] = ["serve"]
    run()


main()
