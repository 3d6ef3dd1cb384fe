"""The one place that starts Ray, and deploys the router and the pools on it.

Ray reads its settings when it is imported, so it is imported only after they are set.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from hotstage.engine.cpu.cache import cache_home, has_kernels
from hotstage.errors import SetupError
from hotstage.policy.types import DECODE, PREFILL
from hotstage.progress import announce
from hotstage.settings import ClusterSettings
from hotstage.store.backend import StoreError
from hotstage.store.open import open_store

# With its defaults, Ray contacts addresses that are not ours.
KEEP_RAY_LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",  # It reports once even when reporting is off.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Use loopback, without probing for an address.
}
TUNING = {
    # Our gRPC server must share the event loop of Serve's own.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    # Idle, these would take cycles from the model.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",  # An idle process for each core.
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
}
# Keeps Ray's chatter off the terminal; the workers' own warnings still reach it.
QUIET_RAY = {
    "RAY_COLOR_PREFIX": "0",
    "PYTHONWARNINGS": "ignore:This API is deprecated",
}
QUIET_SERVE = {"log_level": "ERROR", "enable_access_log": False}
OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum. Neither tokens nor KV go through it.
LOGS_FOLDER = "ray-logs"  # In the state directory. Each run replaces it.
REQUEST_LOG = "requests.jsonl"
STORE_FOLDER = "store"
LINK_TIMEOUT_S = 60.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "hotstage"


@contextlib.contextmanager
def running_cluster(settings: ClusterSettings, state_dir: Path) -> Iterator[None]:
    """Serves requests for the length of the block."""
    pools = settings.pools.values()
    must_compile = not has_kernels() and any(pool.engine.backend == "cpu" for pool in pools)
    settings = replace(
        settings,
        request_log=state_dir.resolve() / REQUEST_LOG,
        store_folder=state_dir.resolve() / STORE_FOLDER,
    )
    _check_store(settings.policy.store, state_dir / STORE_FOLDER)
    announce("Starting Ray")
    with local_ray(state_dir, cpus=sum(pool.cores for pool in pools)):
        from ray import serve

        compiling = " and compiling kernels (the first time only; about a minute)"
        announce("Loading the model" + (compiling if must_compile else ""))
        try:
            router = serve.run(
                _application(settings),
                name="hotstage",
                route_prefix=None,
                logging_config=QUIET_SERVE,
            )
            router.until_complete.remote().result(timeout_s=LINK_TIMEOUT_S)
        except (RuntimeError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            logs = state_dir / LOGS_FOLDER
            raise SetupError(f"The cluster did not start ({cause}). See {logs}.") from None
        yield


@contextlib.contextmanager
def local_ray(state_dir: Path, cpus: int) -> Iterator[None]:
    """Ray and Serve on loopback. However the block ends, none of their processes is left."""
    _on_stop_signals(signal.default_int_handler)
    # Not under the state directory: Ray's socket paths would exceed the 104 bytes allowed.
    with tempfile.TemporaryDirectory(prefix="hotstage-", dir="/tmp") as scratch:
        os.environ.update(_environment(state_dir, scratch))
        ray_folder = Path(scratch, "ray")  # Ray opens its folder to every user, but not ours.
        import ray
        from ray import serve

        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _temp_dir=str(ray_folder),
            )
            serve.start(proxy_location="Disabled", logging_config=QUIET_SERVE)
            _on_stop_signals(signal.default_int_handler)  # In place of Ray's own handler.
            yield
        finally:
            _on_stop_signals(signal.SIG_IGN)  # A second Ctrl-C must not cut this short.
            descendants = psutil.Process().children(recursive=True)
            ray.shutdown()
            _end(descendants)
            _keep_logs(ray_folder / "session_latest/logs", state_dir / LOGS_FOLDER)


def _check_store(redis_url: str | None, folder: Path) -> None:
    async def try_it() -> None:
        async with open_store(redis_url, folder):
            pass

    try:
        asyncio.run(try_it())
    except StoreError as error:
        raise SetupError(str(error)) from None


def _application(settings: ClusterSettings) -> Any:
    from hotstage.decode_workers.actor import DecodeActor
    from hotstage.embedder.actor import EmbedderActor
    from hotstage.prefill_workers.actor import PrefillActor
    from hotstage.router.actor import RouterActor
    from hotstage.worker.actor import deployment_options

    actors: dict[str, Any] = {PREFILL: PrefillActor, DECODE: DecodeActor}
    pools = {}
    for role, pool in settings.pools.items():
        pools[role] = actors[role].options(**deployment_options(pool)).bind(settings)
    embedder: Any = EmbedderActor
    embedder = embedder.bind(settings.embedding) if settings.embedding else None
    router: Any = RouterActor
    return router.options(ray_actor_options={"num_cpus": 0}).bind(settings, pools, embedder)


def _environment(state_dir: Path, scratch: str) -> dict[str, str]:
    # Unless it finds this file in its home, Ray asks the cloud metadata addresses where it is.
    home = state_dir.resolve() / "ray-home"
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    except OSError as error:
        message = f"Cannot write in {state_dir}: {error.strerror}. Give another --state-dir."
        raise SetupError(message) from None
    private_folders = {
        "HOME": str(home),
        "TMPDIR": scratch,
        # What is in the user's real home stays within reach: caches, the hub's token, packages.
        "XDG_CACHE_HOME": str(cache_home()),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    token = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}  # Good for this run only.
    return TUNING | QUIET_RAY | KEEP_RAY_LOCAL | private_folders | token


def _on_stop_signals(handler: Any) -> None:
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, handler)


def _end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)


def _keep_logs(logs: Path, kept: Path) -> None:
    shutil.rmtree(kept, ignore_errors=True)
    with contextlib.suppress(OSError):  # Ray may not have got as far as writing any.
        shutil.copytree(logs, kept)
