"""``trace.jsonl``: the run's curves, in blocks of steps that widen as the run grows, so that the file stays small.

Each line has ``format``, ``step``, ``last_step``, ``count``, and ``[minimum, mean, maximum]`` for each of ``SERIES``
that had finite values. ``loss`` is averaged over accumulated batches and ranks. ``grad_norm`` is before clipping and
free of the loss scale. ``lr`` is the first group's, if that is on the host. ``grad_share`` and ``grad_zeros`` are the
signs of a collapse that ``rollback/vitals.py`` explains. A skipped step has no values, and a batch with several updates
has those of the first. Steps that a later fit in the folder went back behind are thinned first.
"""

import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_stability.incidents import lines

FORMAT = 1
FILE_NAME = "trace.jsonl"
SERIES = (
    "loss",
    "grad_norm",
    "grad_threshold",
    "lr",
    "loss_scale",
    "host_bytes",
    "workers_bytes",
    "device_allocated_bytes",
    "grad_share",
    "grad_zeros",
)

_BLOCKS = 2000  # the most that the steps from 0 to the present one are divided into
_SUPERSEDED_BLOCKS = 500
_LARGEST = 1e300  # leaves room to sum and round


@dataclass(frozen=True, slots=True)
class Block:
    """``count`` steps from ``step`` to ``last_step``, with the minimum, mean and maximum of each series they had."""

    step: int
    last_step: int
    count: int
    series: dict[str, tuple[float, float, float]]


class TraceFile:
    """Appends blocks, and merges those it has whenever the file would pass its cap."""

    MAX_BYTES = 2 * 2**20

    def __init__(self, directory: str) -> None:
        self.path = posixpath.join(directory, FILE_NAME)

    def write(self, samples: NDArray[np.float64]) -> None:
        """Each row holds a step, then a value for each of ``SERIES``. What is not finite counts as absent."""
        blocks = _summarise(samples)
        text = _encode(blocks)
        if lines.size_of(self.path) + len(text) < self.MAX_BYTES:
            lines.append(self.path, text)
        else:
            lines.replace(self.path, _encode(_compact([*self.read(lines.Unread()), *blocks])))

    def read(self, unread: lines.Unread) -> list[Block]:
        return list(lines.read(self.path, FORMAT, _parse, unread))


def split(blocks: Sequence[Block]) -> tuple[list[Block], list[Block]]:
    """The blocks that a later fit went back behind, by a resume or a fresh start; and those that stand."""
    superseded: list[Block] = []
    standing: list[Block] = []
    for block in reversed(blocks):
        (superseded if standing and block.step >= standing[-1].step else standing).append(block)
    return superseded[::-1], standing[::-1]


def coarsen(blocks: Sequence[Block], most: int) -> list[Block]:
    """Merge neighbours, so that the steps up to the last one take at most that many blocks."""
    width = _width(max((block.step for block in blocks), default=0), most)
    return [_merge(list(group)) for _, group in groupby(blocks, lambda block: block.step // width)]


def _compact(blocks: Sequence[Block]) -> list[Block]:
    superseded, standing = split(blocks)
    return [*coarsen(superseded, _SUPERSEDED_BLOCKS)[-_SUPERSEDED_BLOCKS:], *coarsen(standing, _BLOCKS)]


def _width(last_step: int, most: int) -> int:
    """A power of two, so that the blocks of a shorter run fit whole into those of a longer one."""
    return 1 << (last_step // most).bit_length()


def _summarise(samples: NDArray[np.float64]) -> list[Block]:
    steps, values = samples[:, 0].astype(np.int64), samples[:, 1:]
    starts = np.flatnonzero(np.diff(steps // _width(int(steps[-1]), _BLOCKS), prepend=-1))
    ends = np.append(starts[1:], len(steps))
    known = np.isfinite(values)
    values = np.where(known, values.clip(-_LARGEST, _LARGEST), np.nan)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(known, starts, dtype=np.int64)
        figures = np.stack([np.fmin.reduceat(values, starts), means, np.fmax.reduceat(values, starts)], axis=-1)
    columns = steps[starts].tolist(), steps[ends - 1].tolist(), (ends - starts).tolist(), figures.tolist()
    blocks = []
    for first, last, count, row in zip(*columns, strict=True):
        series = {}
        for name, (low, mean, high) in zip(SERIES, row, strict=True):
            if not math.isnan(low):
                series[name] = low, mean, high
        blocks.append(Block(first, last, count, series))
    return blocks


def _merge(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    series = {}
    for name in SERIES:
        if parts := [(*block.series[name], block.count) for block in blocks if name in block.series]:
            lows, means, highs, counts = zip(*parts, strict=True)
            total = sum(counts)
            series[name] = min(lows), sum(m * (n / total) for m, n in zip(means, counts, strict=True)), max(highs)
    first, last = min(block.step for block in blocks), max(block.last_step for block in blocks)
    return Block(first, last, sum(block.count for block in blocks), series)


def _encode(blocks: Sequence[Block]) -> bytes:
    parts = []
    for block in blocks:
        parts.append(f'{{"format":{FORMAT},"step":{block.step},"last_step":{block.last_step},"count":{block.count}')
        for name, (low, mean, high) in block.series.items():
            parts.append(f',"{name}":[{low:.7g},{mean:.7g},{high:.7g}]')
        parts.append("}\n")
    return "".join(parts).encode()


def _parse(record: dict[str, Any]) -> Block:
    series = {}
    for name in SERIES:
        if name in record:
            low, mean, high = map(float, record[name])
            series[name] = low, mean, high
    block = Block(int(record["step"]), int(record["last_step"]), int(record["count"]), series)
    if block.count < 1 or not all(math.isfinite(sum(figures)) for figures in series.values()):
        raise ValueError("not a block of steps")
    return block
