"""The ways in which a fit talks: to the other ranks, and to the user."""

import secrets
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_stability.compat.loggers import Progress, run_directory, run_name
from lightning_stability.compat.sweeps import sweep_of
from lightning_stability.distributed.hotline import Hotline
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.incidents.folders import choose
from lightning_stability.incidents.incident import Incident
from lightning_stability.incidents.reporter import Identity, Reporter
from lightning_stability.incidents.summary import Summary


class Channels(NamedTuple):
    ranks: Ranks
    reporter: Reporter
    hotline: Hotline

    @classmethod
    def of(
        cls,
        trainer: Trainer,
        handlers: Iterable[Callable[[Incident], object]],
        *,
        watching: bool,
        earlier: Summary | None = None,
    ) -> "Channels":
        """Call it on all ranks together. The hotline is yet to be connected."""
        ranks = Ranks.of(trainer)
        directory = run_directory(trainer)
        name = run_name(trainer.logger, directory) if ranks.rank == 0 else ""
        below = choose(directory, earlier).removeprefix(directory) if ranks.rank == 0 else ""
        own, below = ranks.gather(((directory, name, secrets.token_hex(5), sweep_of(trainer)), below))[0]
        identity = Identity(*own)
        folder = identity.directory + below
        reporter = Reporter(Progress(trainer), ranks, identity, folder, handlers, watching=watching)
        return cls(ranks, reporter, Hotline(ranks))
