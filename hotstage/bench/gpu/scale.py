"""How large the check's work is: on a GPU, or in a rehearsal without one."""

from dataclasses import dataclass, replace

from hotstage.bench.steps import Shape, cpu_settings
from hotstage.engine.interface import BackendName, EngineSettings


@dataclass(frozen=True, slots=True, kw_only=True)
class Scale:
    device: str
    backend: BackendName
    checked_models: tuple[str, ...]
    model: str  # The one that is timed.
    context: int  # Of the batch-size frontier.
    batch_sizes: tuple[int, ...]
    prompt_tokens: int  # Of a prefill, a hand-off, and a document of the backlog.
    long_contexts: tuple[int, ...]
    copy_bytes: int
    product_size: int
    chats_per_second: float
    backlog: int  # Callers.
    traffic_s: float  # For each placement.

    def settings(self, shapes: list[Shape]) -> EngineSettings:
        return replace(cpu_settings(shapes, threads=1), backend=self.backend, device=self.device)


ON_GPU = Scale(
    device="cuda",
    backend="cuda",
    checked_models=("1b", "8b"),
    model="8b",
    context=1024,
    batch_sizes=(1, 2, 4, 8, 16, 32, 64, 128, 256),
    prompt_tokens=2048,
    long_contexts=(8192, 32_768),
    copy_bytes=1 << 31,
    product_size=8192,
    chats_per_second=16,
    backlog=48,
    traffic_s=10,
)
# Triton's interpreter checks the kernels. It is too slow for the rest, which runs the cpu back end.
REHEARSAL = Scale(
    device="cpu",
    backend="cpu",
    checked_models=("toy",),
    model="toy",
    context=32,
    batch_sizes=(1, 4),
    prompt_tokens=64,
    long_contexts=(128,),
    copy_bytes=1 << 20,
    product_size=64,
    chats_per_second=8,
    backlog=2,
    traffic_s=0.5,
)
