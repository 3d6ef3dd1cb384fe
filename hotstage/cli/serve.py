"""`hotstage serve`."""

import contextlib
import json
import shlex
import signal
import sys
import time
from pathlib import Path

from hotstage.cluster import default_state_dir, running_cluster
from hotstage.core.blocks import BLOCK_TOKENS
from hotstage.launch.options import Options
from hotstage.launch.prepare import prepare
from hotstage.net import host_and_port
from hotstage.policy.access import KEY_VARIABLE
from hotstage.progress import announce
from hotstage.settings import ClusterSettings


def serve_until_interrupted(options: Options, state_dir: Path | None) -> None:
    started_at = time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        settings = prepare(options)
        with running_cluster(settings, state_dir or default_state_dir()):
            print(_welcome(settings, time.monotonic() - started_at), flush=True)
            try:
                while True:
                    signal.pause()
            finally:
                announce("Stopping")


def _welcome(settings: ClusterSettings, seconds: float) -> str:
    url = f"{'https' if settings.tls else 'http'}://{host_and_port(settings.host, settings.port)}"
    engine = next(iter(settings.pools.values())).engine
    workers = " and ".join(f"{pool.workers} {role}" for role, pool in settings.pools.items())
    chat = (
        [sys.argv[0]]
        if Path(sys.argv[0]).name == "hotstage"
        else [sys.executable, "-m", "hotstage"]
    )
    chat += ["chat"] if url == "http://127.0.0.1:8000" else ["chat", "--url", url]
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    is_open = settings.policy.admits_anonymous
    callers = "anyone who can connect" if is_open else "by API key"
    key = "" if is_open else f' -H "Authorization: Bearer ${KEY_VARIABLE}"'
    return f"""
Serving {" and ".join(settings.served_names)} (ready in {seconds:.0f} s)
  HTTP     {url}/v1
  gRPC     {host_and_port(settings.host, settings.grpc_port)}
  Access   {callers}, {"over" if settings.tls else "without"} TLS
  Workers  {workers}, {settings.placement}
  Engine   {engine.backend} back end on {engine.device}, {engine.number_format}
  Context  {settings.max_context} tokens; KV for {engine.kv_blocks * BLOCK_TOKENS} on each worker

Try one of these in another terminal. Ctrl-C stops the cluster.
  {shlex.join(chat)}
  curl {url}/v1/chat/completions{key} -d '{body}'
"""
