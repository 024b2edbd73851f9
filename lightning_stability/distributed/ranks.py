"""Agreeing with the other ranks. With one rank, nothing here communicates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """Every method is a collective: all ranks must call it at the same point, so branch only on what it returns."""

    def __init__(self, rank: int = 0, size: int = 1, device: torch.device | None = None) -> None:
        self.rank = rank
        self.size = size
        self.device = device or torch.device("cpu")
        self.several = size > 1
        self._replicas: list[int] = []  # by rank, which of the step's batches it gets, if some get the same
        self.outbox: list[tuple[str, Any]] = []
        self.subscribers: dict[str, Callable[[int, Any], None]] = {}

    @classmethod
    def of(cls, trainer: Trainer) -> "Ranks":
        """Under tensor parallelism, a whole group is one replica to the sampler."""
        ranks = cls(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        sampler = trainer.distributed_sampler_kwargs or {}
        if sampler.get("num_replicas", ranks.size) < ranks.size:
            ranks._replicas = ranks.gather(sampler["rank"])
        return ranks

    @property
    def share_batches(self) -> bool:
        return len(set(self._replicas)) < len(self._replicas)

    def sharing_with(self, rank: int) -> set[int]:
        """Not a collective. The ranks that work on the same batch as that one, itself included."""
        return {other for other, replica in enumerate(self._replicas) if replica == self._replicas[rank]} | {rank}

    def leader_of(self, rank: int) -> int:
        """Not a collective. The first of those, which speaks for them all."""
        return min(self.sharing_with(rank))

    @cached_property
    def dtype(self) -> torch.dtype:
        """Not a collective. The widest float that the device computes in: MPS, for one, has no float64."""
        try:
            one = torch.ones((), dtype=torch.float64, device=self.device)
            # Some devices refuse only the kernel, and some make do with float32 in silence.
            return torch.float64 if float(one + 2**-40) > 1 else torch.float32
        except torch.OutOfMemoryError:
            raise  # no answer, and the ranks must not differ in it
        except (TypeError, RuntimeError):
            return torch.float32

    @contextmanager
    def solo(self) -> Iterator[None]:
        """For work that only this rank does: inside, every question gets this rank's own answer."""
        several, self.several = self.several, False
        try:
            yield
        finally:
            self.several = several

    def sum(self, values: Tensor | list[float]) -> list[float]:
        """One collective on the strategy's device, as NCCL requires, and one read to the host.

        A tensor is summed in place, in its own precision. Plain numbers are summed in double precision on any device.
        """
        if not isinstance(values, Tensor):
            if not self.several:
                return list(map(float, values))
            if self.dtype is not torch.float64:
                return self._sum_on_host(values)
            values = torch.tensor(values, dtype=torch.float64, device=self.device)
        if self.several:
            dist.all_reduce(values)
        return values.tolist()

    def _sum_on_host(self, values: list[float]) -> list[float]:
        """The device only carries each rank's bits. All add them up in the same order, and so get the same sums."""
        bits = np.array(self.table(np.array(values, np.float64).view(np.int32).tolist()), np.int32)
        return list(map(sum, zip(*bits.view(np.float64).tolist(), strict=True)))

    def table(self, values: list[int]) -> list[list[int]]:
        """Each rank's numbers, of 32 bits, with one collective."""
        own = torch.tensor(values, dtype=torch.int32, device=self.device)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own)
        return torch.stack(parts).tolist()

    def gather(self, value: T) -> list[T]:
        """Each rank's value. It pickles, so it belongs on the fault path."""
        values = [value] * (self.size if self.several else 1)
        if self.several:
            dist.all_gather_object(values, value)
        return values

    def all(self, value: bool) -> bool:
        return all(self.gather(value))

    def any(self, value: bool) -> bool:
        return any(self.gather(value))

    def first(self, value: T | None) -> tuple[int, T] | None:
        """The lowest rank that has a value, and that value."""
        found = [(rank, item) for rank, item in enumerate(self.gather(value)) if item is not None]
        return None if not found else found[0] if self.several else (self.rank, found[0][1])

    def first_text(self, text: str | None) -> str | None:
        found = self.first(text)
        return found and f"{found[1]}{self.naming(found[0])}"

    def naming(self, rank: int | None) -> str:
        """For messages: `` on rank 1``, or nothing where there is nothing to tell apart."""
        return f" on rank {rank}" if self.several and rank is not None else ""

    def post(self, topic: str, payload: Any) -> None:
        """Not a collective. Hands something that only this rank knows to every rank's subscriber, at the next step."""
        if self.size > 1:
            self.outbox.append((topic, payload))
        else:
            self.subscribers[topic](self.rank, payload)

    def deliver(self) -> None:
        outbox, self.outbox = self.outbox, []
        for rank, letters in enumerate(self.gather(outbox)):
            for topic, payload in letters:
                self.subscribers[topic](rank, payload)


def average_gradients(ranks: Ranks, parameters: Sequence[Tensor]) -> None:
    """What DDP would have done with gradients that were made behind its back."""
    own = [(p.grad is not None, p.grad is not None and p.grad.is_sparse) for p in parameters]
    flags = ranks.sum([flag for pair in own for flag in pair])
    for parameter, present, sparse in zip(parameters, flags[::2], flags[1::2], strict=True):
        if present:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            # In place where possible: a rank that ran out of memory here would leave the others waiting.
            flat = gradient.contiguous().div_(ranks.size)
            dist.all_reduce(flat)
            parameter.grad = flat.to_sparse(1) if sparse else gradient.copy_(flat)
