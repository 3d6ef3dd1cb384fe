"""The cards of an imagined host, and how much of their memory each process holds.

Each process keeps its claims as files in one folder. So processes that share a card see each
other's use, and the claims of one that is killed lapse with it.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

VARIABLE = "HOTSTAGE_TEST_CUDA"
MIB = 1 << 20


@dataclass(frozen=True)
class Card:
    # Sizing sets most of this aside for CUDA itself, so a tiny model gets a small pool.
    memory_bytes: int = 1600 * MIB
    foreign_bytes: int = 0  # In use by other programs.
    name: str = "Stand-in GPU"
    capability: tuple[int, int] = (9, 0)


@dataclass(frozen=True)
class Host:
    folder: str | Path
    cards: tuple[Card, ...] = (Card(),)
    seed: int = 0
    mapping_stall_s: float = 0  # How long mapping another process's memory holds the GIL.
    computes: bool = True  # If not, memory is only counted, so a model of any size can be loaded.

    @classmethod
    def from_environment(cls):
        fields = json.loads(os.environ[VARIABLE])
        return cls(**fields | {"cards": tuple(Card(**card) for card in fields["cards"])})

    def visible(self):
        """The indices of the cards that CUDA shows this process, in CUDA's order."""
        everything = list(range(len(self.cards)))
        if "CUDA_VISIBLE_DEVICES" not in os.environ:
            return everything
        known = {name: index for index in everything for name in (str(index), uuid_of(index))}
        visible = []
        for name in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
            if name.strip() not in known:
                break  # CUDA ignores everything from the first bad entry on.
            visible.append(known[name.strip()])
        return visible

    def claim(self, card, name, size_bytes, owner=None):
        """Notes memory that this process has allocated, or has mapped from the process `owner`."""
        path = Path(self.folder, f"claim-{os.getpid()}-{name}")
        claim = {"card": card, "producer": os.getpid(), "owner": owner, "size_bytes": size_bytes}
        partial = path.with_name(f"new-{path.name}")
        partial.write_text(json.dumps(claim))
        partial.replace(path)
        return path

    def free_bytes(self, card):
        """A dead process's memory stays in use for as long as another process has it mapped."""
        sizes = {}
        for path in Path(self.folder).glob("claim-*"):
            try:
                claim = json.loads(path.read_text())
            except FileNotFoundError:
                continue
            if claim["card"] != card or not _is_alive(claim["producer"]):
                continue
            if claim["owner"] is None:
                sizes[claim["producer"]] = claim["size_bytes"]
            elif not _is_alive(claim["owner"]):
                sizes[claim["owner"]] = claim["size_bytes"]
        return self.cards[card].memory_bytes - self.cards[card].foreign_bytes - sum(sizes.values())


def uuid_of(card):
    return f"GPU-{card + 1:08x}-0000-0000-0000-000000000000"


def launcher(host):
    """Words to put before a command, so that it and every Python that it starts see this host."""
    here = Path(__file__).parent
    return [
        "env",
        f"{VARIABLE}={json.dumps(asdict(host), default=str)}",
        f"PYTHONPATH={here / 'startup'}{os.pathsep}{here.parents[2]}",
        "TRITON_INTERPRET=1",
    ]


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
