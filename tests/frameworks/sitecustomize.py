"""Python runs this first, since the tests put its folder on PYTHONPATH. It keeps a framework on loopback."""

import os
import sys

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    NO_GCE_CHECK="true",
    NO_PROXY="*",
    OTEL_SDK_DISABLED="true",
)


def only_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"tests talk only to loopback, not to {host!r}")


sys.addaudithook(only_loopback)
