"""A worker pod's readiness probe. It passes while Ray runs in the pod and some router is ready.

KubeRay calls a RayService ready while any pod but the head is, so workers alone must not count.
No call reaches a worker through a Service, so a worker that is not ready still does its work.
"""

import socket
import sys
from urllib.request import ProxyHandler, build_opener

TIMEOUT_S = 5


def main(agent_port: str, service: str, service_port: int) -> None:
    try:
        url = f"http://127.0.0.1:{agent_port}/api/healthz"
        build_opener(ProxyHandler({})).open(url, timeout=TIMEOUT_S).close()
    except OSError as error:
        sys.exit(f"Ray is not healthy ({error}).")
    try:  # A Service that has no ready pod refuses connections.
        socket.create_connection((service, service_port), TIMEOUT_S).close()
    except OSError as error:
        sys.exit(f"No router is ready behind {service} ({error}).")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
