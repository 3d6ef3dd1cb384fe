"""The empty Serve application that `python -m benchmarks start` compares with. Run as a module."""

import sys
from pathlib import Path

from hotstage.cluster import local_ray, wait_for_stop_signal


class Empty:
    pass


def serve_nothing(state_dir: Path) -> None:
    with local_ray(state_dir, cpus=1):
        from ray import serve

        serve.run(serve.deployment(Empty).bind(), route_prefix=None)
        print("Serving nothing", flush=True)
        wait_for_stop_signal()


if __name__ == "__main__":
    serve_nothing(Path(sys.argv[1]))
