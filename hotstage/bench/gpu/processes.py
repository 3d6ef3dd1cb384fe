"""Starts a worker's processes without Ray."""

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.interface import EngineSettings
from hotstage.engine.load import run_follower

# Children are forked from a process that has imported torch, but has never touched CUDA.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch"])


@contextlib.contextmanager
def child(gpu: int, target: Callable[..., None], *arguments: Any) -> Iterator[Any]:
    """A process that sees one GPU, as a Ray actor does. It is killed at the end of the block."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = visible.split(",")[gpu] if visible else str(gpu)
    process = CONTEXT.Process(target=_on_card, args=(card, target, *arguments))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def followers(checkpoint: Checkpoint, settings: EngineSettings) -> Iterator[EngineSettings]:
    """Every rank but the first, which is to be loaded with the settings that this yields."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        settings = replace(settings, meeting_place=folder)
        for rank in range(1, settings.ranks):
            gpu = rank if settings.device == "cuda" else 0
            stack.enter_context(child(gpu, run_follower, checkpoint, settings, rank))
        yield settings


def _on_card(card: str, target: Callable[..., None], *arguments: Any) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = card
    target(*arguments)
