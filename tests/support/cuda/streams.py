"""Streams that put their work off, and the events that order them.

Nothing runs when it is launched. Work runs when a thread waits for it, and a seeded choice of
other streams' work runs in between. So code that leaves out a wait reads what was there before.
"""

import contextlib
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

# The chance that a stream gets ahead at each opportunity. With 0, only awaited work ever runs.
EAGERNESS = (0.0, 0.3, 0.7)


class CudaError(RuntimeError):
    """A mistake that a real card would report, or would turn into a wrong result."""


@dataclass(frozen=True)
class Work:
    name: str
    run: Callable[[], object]
    blocks: tuple = ()  # The memory that it touches.
    may_block: bool = False  # It waits for another stream, or for another process.
    is_exchange: bool = False  # Other processes wait for it, so it cannot be put off.


class Scheduler:
    """All the streams of one process."""

    def __init__(self, seed, computes):
        self.random = random.Random(seed)
        self.waits = Counter()  # How often each thread has blocked, by the thread's name.
        self.fault = None
        self._eagerness = EAGERNESS[seed % len(EAGERNESS)]
        self._computes = computes
        self._streams = []
        self._of_thread = threading.local()
        self.default_stream = self.new_stream()

    def new_stream(self, device=None, priority=0):
        self._streams.append(Stream(self))
        return self._streams[-1]

    def current_stream(self, device=None):
        return getattr(self._of_thread, "stream", self.default_stream)

    @contextlib.contextmanager
    def on_stream(self, stream):
        previous, self._of_thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._of_thread.stream = previous

    def launch(self, work):
        self.current_stream().put(work)

    def synchronize(self, device=None):
        self.wait({stream: stream.launched for stream in self._streams})

    def wait(self, positions):
        """Blocks the host until each of these streams has done so much of its work."""
        if self.current_stream().capture is not None:
            raise CudaError("The host waited for the device while a graph was being captured.")
        self.waits[threading.current_thread().name] += 1
        for stream, position in positions.items():
            stream.run_until(position)
        self.raise_any_fault()

    def interleave(self):
        for stream in self.random.sample(self._streams, len(self._streams)):
            while self.random.random() < self._eagerness and stream.run_one_if_ready():
                pass

    def perform(self, work):
        """As on a card, nothing runs after the first fault, and every later wait reports it."""
        if self.fault:
            return
        try:
            if any(block.is_reusable() for block in work.blocks):
                raise CudaError("It used memory that had been freed.")
            if self._computes or work.may_block:
                with torch.inference_mode():
                    work.run()
        except Exception as error:
            self.fault = self.fault or (work.name, error)

    def raise_any_fault(self):
        if self.fault:
            name, error = self.fault
            raise CudaError(f"CUDA error in {name}: {error}") from error


class Stream:
    def __init__(self, scheduler):
        self.launched = 0
        self.done = 0
        self.capture = None  # The graph that takes this stream's work for now.
        self._scheduler = scheduler
        self._queue = deque()
        self._launching = threading.Lock()
        self._running = threading.Lock()

    def put(self, work):
        self._scheduler.raise_any_fault()
        if self.capture is not None:
            self.capture.record(work)
            return
        with self._launching:
            self._queue.append(work)
            self.launched += 1
            position = self.launched
        if work.is_exchange:
            self.run_until(position)
        self._scheduler.interleave()

    def run_until(self, position):
        while self.done < position:
            self._scheduler.interleave()
            # Another thread may be running this stream, and may pass the position meanwhile.
            if self._running.acquire(timeout=0.005):
                try:
                    if self.done < position:
                        self._run_next()
                finally:
                    self._running.release()

    def run_one_if_ready(self):
        if not self._running.acquire(blocking=False):
            return False
        try:
            is_ready = bool(self._queue) and not self._queue[0].may_block
            if is_ready:
                self._run_next()
            return is_ready
        finally:
            self._running.release()

    def synchronize(self):
        self._scheduler.wait({self: self.launched})

    def record_event(self, event=None):
        event = event or Event(self._scheduler)
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def _run_next(self):
        self._scheduler.perform(self._queue.popleft())
        self.done += 1


class Event:
    """A place in a stream's work. One that was never recorded counts as complete, as in CUDA."""

    def __init__(self, scheduler, enable_timing=False, blocking=False):
        self._scheduler = scheduler
        self._stream, self._position = scheduler.default_stream, 0
        self._reached_at = None

    def record(self, stream=None):
        self._stream = stream or self._scheduler.current_stream()
        if self._stream.capture is not None:
            raise NotImplementedError("The stand-in cannot capture an event in a graph.")
        self._stream.put(Work("an event", self._note_time))
        self._position = self._stream.launched

    def synchronize(self):
        self._scheduler.wait({self._stream: self._position})

    def query(self):
        """Each call lets the stream take one step, so that a loop that polls comes to an end."""
        self._stream.run_until(min(self._position, self._stream.done + 1))
        self._scheduler.raise_any_fault()
        return self._stream.done >= self._position

    def wait(self, stream=None):
        source, position = self._stream, self._position
        waiting = Work("a wait for an event", lambda: source.run_until(position), may_block=True)
        (stream or self._scheduler.current_stream()).put(waiting)

    def elapsed_time(self, end):
        if None in (self._reached_at, end._reached_at):
            raise CudaError("Both events must be complete before the time between them is read.")
        return 1000 * (end._reached_at - self._reached_at)

    def _note_time(self):
        self._reached_at = time.perf_counter()
