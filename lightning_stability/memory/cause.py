"""Telling what grew from two censuses. Nothing is blamed unless its own growth accounts for the pool's."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from lightning_stability.memory.trend import MIB

Pool = Literal["host", "workers", "device", "device_cache"]
Kind = Literal[
    "tensors", "graphs", "metric", "hooks", "objects", "workers", "outside_tensors", "fragmentation", "unknown"
]

_ENOUGH = 0.5  # of the growth, for a cause to be named
_CACHED_SHAPES = 300  # by this many input shapes, kernel caches are full


@dataclass
class Holding:
    """What one path holds, with all that is below it. In a large container, figures come from a sample.

    Attributes:
        parent: The path above it.
        role: Whether it is part of a metric, or a table of hooks.
        length: Its items, a tensor's elements, or the nodes of a tensor's graph.
        host: Bytes of host memory, of which ``host_tensors`` are in tensors and graphs.
        graphs: How many of its ``tensors`` have a graph.
    """

    parent: str | None
    type: str
    role: Literal["metric", "hooks"] | None = None
    length: int = 0
    sampled: bool = False
    host: float = 0.0
    host_tensors: float = 0.0
    device: float = 0.0
    tensors: float = 0.0
    graphs: float = 0.0


@dataclass(frozen=True)
class Tally:
    """All tensors that Python holds, wherever they are: their host bytes, and how many have a graph."""

    host: int
    graphs: int


@dataclass(frozen=True)
class Census:
    """The size of everything at one time.

    Attributes:
        holdings: By path.
        tally: ``None`` if there were too many objects to go through.
        heap_free: Bytes that ``malloc`` holds unused; ``None`` where that cannot be asked.
        shapes: How many different input shapes the run has seen.
    """

    holdings: dict[str, Holding] = field(default_factory=dict)
    tally: Tally | None = None
    heap_free: int | None = None
    shapes: int = 0


@dataclass(frozen=True)
class Suspect:
    """A path that grew by ``size`` bytes and ``items`` items."""

    path: str
    holding: Holding
    size: float
    items: int


@dataclass(frozen=True)
class Cause:
    """Why a pool grew.

    Attributes:
        suspects: The paths to blame, worst first.
        hooks: Tables of hooks that grew without being to blame. That is a mistake whatever it costs.
        new_shapes: Input shapes were often new, so kernel caches may still be filling.
    """

    kind: Kind
    suspects: tuple[Suspect, ...] = ()
    hooks: tuple[Suspect, ...] = ()
    new_shapes: bool = False


def find_cause(pool: Pool, before: Census, after: Census, gained: float, steps: int) -> Cause:
    """Why ``pool`` gained that many bytes in the steps between two censuses."""
    new_shapes = after.shapes < _CACHED_SHAPES and after.shapes - before.shapes >= max(2, steps / 4)
    if pool == "workers":
        return Cause("workers", new_shapes=new_shapes)
    if pool == "device_cache":
        return Cause("fragmentation")
    grown = sorted(_grown(before, after, on_device=pool == "device"), key=lambda suspect: -suspect.size)
    idle = 0
    if pool == "host" and before.heap_free is not None and after.heap_free is not None:
        idle = max(0, after.heap_free - before.heap_free)
    main = [suspect for suspect in grown if suspect.size >= max(1.0, grown[0].size / 10)]
    explained = sum(suspect.size for suspect in main)
    # Small tensors that are kept pin the freed heap around them, and so cost far more than their size.
    pinning = bool(main) and main[0].holding.tensors > 0 and explained >= _ENOUGH / 2 * (gained - idle)
    blamed = tuple(main[:3]) if explained >= _ENOUGH * gained or (pinning and idle >= _ENOUGH * gained) else ()
    hooks = tuple(suspect for suspect in grown if suspect.holding.role == "hooks" and suspect not in blamed)[:3]
    if blamed:
        return Cause(kind_of(blamed[0].holding), blamed, hooks)
    if idle >= 0.8 * gained:
        return Cause("fragmentation", (), hooks, new_shapes)
    if pool == "host" and before.tally is not None and after.tally is not None:
        in_tensors, graphs = after.tally.host - before.tally.host, after.tally.graphs - before.tally.graphs
        if in_tensors < 0.1 * gained and graphs <= 0 and not any(suspect.holding.graphs for suspect in grown):
            return Cause("outside_tensors", (), hooks, new_shapes)
    return Cause("unknown", (), hooks, new_shapes and pool == "host")


def kind_of(holding: Holding) -> Kind:
    if holding.role is not None:
        return holding.role
    if holding.graphs:
        return "graphs"
    return "tensors" if holding.device or holding.host_tensors >= holding.host / 4 else "objects"


def worth_an_alert(cause: Cause, total: float, room: float) -> bool:
    """The less is known of a cause, the more it must have taken: healthy runs fill caches and heaps too."""
    if cause.suspects:
        return True
    warming_up = cause.kind == "fragmentation" or cause.new_shapes
    return total >= min((1024 if warming_up else 128) * MIB, room / 4)


def _grown(before: Census, after: Census, *, on_device: bool) -> list[Suspect]:
    """The paths that got longer, each with the bytes that no path below it accounts for."""
    gains: dict[str, float] = {}
    below: defaultdict[str | None, float] = defaultdict(float)
    for path, now in after.holdings.items():
        if (then := before.holdings.get(path)) is None:
            continue
        size, earlier = (now.device, then.device) if on_device else (now.host, then.host)
        # Two samples of a large container differ by chance, and its length does not.
        gains[path] = size * (1 - then.length / now.length) if now.sampled else size - earlier
        below[now.parent] += gains[path]
    return [
        Suspect(path, after.holdings[path], max(0.0, gain - below[path]), items)
        for path, gain in gains.items()
        if (items := after.holdings[path].length - before.holdings[path].length) > 0
    ]
