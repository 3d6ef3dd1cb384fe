"""A router pod's startup probe. It passes once its Ray cluster has had all of its workers.

The first pod to see them leaves a mark on the shared volume. So a router that restarts later
serves at once, even if a worker is missing then.
"""

import json
import os
import ssl
import sys
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

TIMEOUT_S = 5


def count_workers(url: str) -> int:
    unverified = ssl.create_default_context()  # The certificate names the Service, not the pod.
    unverified.check_hostname = False
    unverified.verify_mode = ssl.CERT_NONE
    opener = build_opener(ProxyHandler({}), HTTPSHandler(context=unverified))
    headers = {"authorization": f"Bearer {os.environ['HOTSTAGE_ADMIN_KEY'].strip()}"}
    with opener.open(Request(f"{url}/status", headers=headers), timeout=TIMEOUT_S) as response:
        status = json.load(response)
    serving: int = sum(min(pool["workers"], pool["min_workers"]) for pool in status["pools"])
    # KubeRay counts a worker that is refused for its weights, and deletes the old cluster.
    return serving + len(status["refused_workers"])


def main(url: str, marks: Path, needed: int) -> None:
    mark = marks / os.environ["RAY_CLUSTER_NAME"]
    if mark.exists():
        return
    try:
        started = count_workers(url)
    except OSError as error:
        sys.exit(f"The router does not answer yet ({error}).")
    if started < needed:
        sys.exit(f"Only {started} of {needed} workers have started.")
    try:
        marks.mkdir(exist_ok=True)
        mark.touch()
    except OSError as error:  # A full volume must not keep the cluster from serving.
        print(f"Cannot write {mark}: {error.strerror}.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
