"""What the run looked like when it was last well: its losses, its weights' sizes, and snapshots to go back to."""

import copy
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.guard import Guard
from lightning_stability.incidents.incident import compose
from lightning_stability.rollback.blame import Blame, compare
from lightning_stability.rollback.divergence import (
    LossTrend,
    block_length,
    grew_alone,
    grew_together,
    growth_is_damage,
    largest_growth,
    may_be_stalled,
)
from lightning_stability.rollback.escalation import choose_target, coming_rate
from lightning_stability.state.attributes import mark_attributes
from lightning_stability.state.health import Scan
from lightning_stability.state.patience import PatienceMark, mark_patience
from lightning_stability.state.snapshots import Snapshot, Snapshots
from lightning_stability.tensors.norms import Reading

_RECENT = 300  # steps within which growth counts as fast
_PROVING = 25  # calm steps that speak for a rate


@dataclass
class Extras:
    """What goes with a snapshot. The step after it was made at ``scale`` times the ``scheduled`` rates."""

    trends: defaultdict[int, LossTrend]
    guards: dict[Guard, dict[str, Any]]
    patience: list[PatienceMark]
    age: int
    scheduled: list[float] = field(default_factory=list)
    scale: float = 1.0

    @property
    def rates(self) -> list[float]:
        return [rate * self.scale for rate in self.scheduled]


@dataclass(frozen=True)
class Suspicion:
    """Weights have grown fast, while the loss has ``spiked`` along with the gradient norm, or ``stalled``.

    ``loss`` is the median of the last block, and ``level`` that of the last calm one.
    """

    what: str
    spiked: bool
    stalled: bool
    loss: float
    level: float
    growth: float


class GoodState:
    """Time here is ``clock``, which counts windows. ``global_step`` will not do: it counts each optimizer."""

    def __init__(self, step: GuardedStep, snapshots: Snapshots, snapshot_every: int) -> None:
        self._step = step
        self._snapshots = snapshots
        self._snapshot_every = snapshot_every
        self.clock = 0
        self.updates = 0
        self._undone = 0  # of those, by rollbacks
        self._trends: defaultdict[int, LossTrend] = defaultdict(LossTrend)  # by optimizer
        self._reference = Scan()  # the weights when the losses were last calm
        self._last_good = 0  # the state at this time went on to make a good step
        self._calm_until = 0  # no loss had begun to climb by this time
        self._outlier_at = self._leap_at = -math.inf
        self._just_restored = False
        self.data_is_extreme = False  # the weights of the last rollback did badly on the very next batch
        self._recent: deque[tuple[int, float, float]] = deque(maxlen=12)  # optimizer, loss, gradient norm
        self._held: Snapshot | None = None
        self._unrated: Extras | None = None  # of the snapshot that the next step starts from
        self._block_began = 0
        self._block_left = block_length(0)
        self._snapshot_left = snapshot_every
        self._snapshot_failed = False

    def state_dict(self) -> dict[str, Any]:
        trends = {index: asdict(trend) for index, trend in self._trends.items()}
        return {"clock": self.clock, "updates": self.updates, "block_left": self._block_left, "trends": trends}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clock, self.updates, self._block_left = state["clock"], state["updates"], state["block_left"]
        self._trends.update({index: LossTrend(**trend) for index, trend in state["trends"].items()})

    def begin_from(self, scan: Scan) -> None:
        self._reference = scan
        self._last_good = self._calm_until = self._block_began = self.clock
        self._take_snapshot(scan)

    def observe(self, readings: Sequence[Reading]) -> bool:
        """Take in an accepted window, and return whether its losses raise a new concern."""
        self._last_good = self.clock
        self.clock += 1
        self.updates += 1
        self._block_left -= 1
        self._snapshot_left -= 1
        if self._unrated is not None:
            rates = self._step.rates
            self._unrated.scheduled, self._unrated.scale = rates.scheduled(), rates.scale
            self._unrated = None
        concerns = [self._trends[r.optimizer].observe(r.loss, r.norm) for r in readings if r.loss is not None]
        self._recent += ((r.optimizer, r.loss, r.norm) for r in readings if r.loss is not None)
        if any(concerns) and any(trend.leapt for trend in self._trends.values()):
            self._leap_at = self.clock
        if self._just_restored:
            self._just_restored, self.data_is_extreme = False, self.concerned
        return any(concerns)

    @property
    def concerned(self) -> bool:
        return any(trend.streak for trend in self._trends.values())

    @property
    def _age(self) -> int:
        """How many updates the present weights have had."""
        return self.updates - self._undone

    def stood_out(self, losses: Iterable[tuple[int, float | None]], snapshot: Snapshot) -> bool:
        """Whether one of these optimizers' losses would have been high when the snapshot was taken."""
        trends = self._trends_at(snapshot)
        return any(trends[index].is_high(loss) for index, loss in losses if loss is not None)

    def _trends_at(self, snapshot: Snapshot) -> defaultdict[int, LossTrend]:
        restarted = {index: trend.restarted() for index, trend in self._trends.items()}
        return defaultdict(LossTrend, restarted | copy.deepcopy(snapshot.extras.trends))

    @property
    def losses_are_from(self) -> list[int]:
        """The optimizers that have had a loss."""
        return list(self._trends)

    @property
    def review_due(self) -> bool:
        return self._block_left <= 0 or (self._snapshot_left <= 0 and not self.concerned) or self.updates == 1

    def review(self, scan: Scan) -> None:
        """Move on with a state in which ``scan`` found nothing wrong."""
        if self.updates == 1 and any(self._step.ranks.gather(bool(scan.norms.keys() - self._reference.norms.keys()))):
            self._snapshots.kept.clear()  # lazy layers had no values before the first batch
            self.begin_from(scan)
        self._snapshots.admit_new_parameters()
        if self._block_left <= 0:
            calm = [trend.close_block() for trend in self._trends.values()]
            if all(calm):
                self._reference = scan
                # A climb may begin late in a block and not yet move its median, so only its start is known to be calm.
                self._calm_until = self._calm_until if self._held else self._block_began
            self._block_began, self._block_left = self.clock, block_length(self.updates)
        if self._snapshot_left <= 0 and not self.concerned:
            self._take_snapshot(scan)

    def growth(self, scan: Scan) -> tuple[float, str]:
        return largest_growth(self._reference.sizes, scan.sizes)

    def runaway(self, scan: Scan) -> str | None:
        """Describe a weight that has grown so much that no other evidence is needed."""
        growth, name = self.growth(scan)
        damaged = growth_is_damage(growth, self._age, self._trends.values())
        return f"the parameter {name} had grown {growth:.3g}x" if damaged else None

    def grew_alone(self, scan: Scan) -> bool:
        return grew_alone(self._reference.sizes, scan.sizes)

    def suspicion(self, scan: Scan) -> Suspicion | None:
        """At the end of a block: the signs of a divergence that is too quiet for a concern."""
        if self._block_left > 0 or (target := self._target()) is None or self.clock - target.clock > _RECENT:
            return None
        if not self._trends or not grew_together(target.scan.sizes, scan.sizes):
            return None
        growth, name = largest_growth(target.scan.sizes, scan.sizes)
        earlier = target.extras.trends
        jolt = max(trend.jolt for trend in self._trends.values())
        stalled = all(trend.stalled_since(earlier.get(i, LossTrend()), growth) for i, trend in self._trends.items())
        stalled &= may_be_stalled(self.clock - target.clock, growth)
        stalled &= self._leap_at < target.clock  # or an outlier has set the run back, and not the rate
        if not jolt and not stalled:
            return None
        sign = f"leapt to {jolt[0]:.3g}, at {jolt[1]:.3g}x the usual gradient norm" if jolt else "did not fall much"
        what = f"In {self.clock - target.clock} steps {name} grew {growth:.3g}x, and the loss {sign}."
        worst = max(self._trends.values(), key=lambda trend: trend.median)
        return Suspicion(what, bool(jolt), stalled, worst.median, worst.level or 0.0, growth)

    def rate_is_proven(self) -> bool:
        """Whether the run has been calm for a while, at about the present rate or a higher one."""
        target, rates = self._target(), self._step.rates
        if target is None or self._calm_until < _PROVING:
            return False
        pairs = zip(rates.scheduled(), target.extras.rates, strict=False)
        return all(self._step.ranks.gather(all(now * rates.scale <= 2 * then for now, then in pairs)))

    def coming_rates(self) -> list[float]:
        """The scheduled rates that a new scale must suit."""
        rates, target = self._step.rates, self._target()
        earlier = itertools.chain(target.extras.scheduled if target else (), itertools.repeat(math.inf))
        return list(map(coming_rate, earlier, rates.scheduled(), rates.configured()))

    def hold_target(self) -> Snapshot | None:
        """The snapshot from before any climb. It stays that, and is kept, until it is released or restored."""
        self._held = self._target()
        return self._held

    def release_target(self) -> None:
        self._held = None

    def snapshot_now(self, scan: Scan) -> Snapshot | None:
        return self._snapshots.kept[-1] if not scan.broken and self._take_snapshot(scan) else None

    def _target(self) -> Snapshot | None:
        kept = self._snapshots.kept
        return kept[choose_target(self._snapshots.clocks, self._calm_until)] if kept else None

    def describe_climb(self) -> str:
        trend = max(self._trends.values(), key=lambda trend: trend.streak)
        return f"The loss rose from about {trend.level:.3g} to {(trend.level or 0) + trend.peak:.3g}"

    def describe_recent(self) -> str | None:
        """How the loss and the gradient norm moved in the last steps, for the optimizer with the largest norm."""
        if not self._recent:
            return None
        worst = max(self._recent, key=lambda entry: entry[2])[0]
        _, losses, norms = zip(*[entry for entry in self._recent if entry[0] == worst][-6:], strict=True)
        return f"losses {', '.join(f'{x:.3g}' for x in losses)}; gradient norms {', '.join(f'{x:.3g}' for x in norms)}"

    def blame(self, scan: Scan) -> Blame:
        """Run the batch in hand on these weights, and on those that a rollback would restore."""
        if (earlier := self._target()) is None or not self._step.replayer.possible:
            return Blame.UNKNOWN
        step = self._step
        put_attributes_back = mark_attributes(step.trainer.lightning_module)
        blame = compare(step.replayer.last_batch, step.ranks, self._snapshots, earlier, scan, self._trends)
        put_attributes_back()
        if Blame.OUTLIER in blame:
            self._outlier_at = self.clock
        # The harm that an outlier did may take a step or two to show.
        return blame | Blame.OUTLIER if self.clock - self._outlier_at <= 2 else blame

    def last_good(self) -> Snapshot | None:
        """The snapshot that a rollback would restore, if the state broke now."""
        kept = self._snapshots.kept
        return kept[choose_target(self._snapshots.clocks, self._good_until)] if kept else None

    @property
    def _good_until(self) -> int:
        return self._calm_until if self.concerned or self._held else self._last_good

    def restore(self, scan: Scan, *, before_the_climb: bool, further_back: bool) -> Snapshot:
        good_until = self._calm_until if before_the_climb else self._good_until
        index = choose_target(self._snapshots.clocks, good_until, further_back=further_back)
        with self._step.rewinding():
            snapshot = self._snapshots.rewind(index, scan)
        self._recent.clear()
        self._held, self._leap_at, self._just_restored = None, -math.inf, True
        for guard, state in snapshot.extras.guards.items():
            guard.rewind(state)
        self._trends, self._reference = self._trends_at(snapshot), snapshot.scan
        self._last_good = self._calm_until = snapshot.clock
        self._undone = self.updates - snapshot.extras.age
        self._block_began, self._block_left = self.clock, block_length(0)
        self._snapshot_left = self._snapshot_every
        return snapshot

    def _take_snapshot(self, scan: Scan) -> bool:
        self._snapshot_left = self._snapshot_every
        others = {guard: guard.state_dict() for guard in self._step.guards if not guard.restores_state}
        ranks, failure = self._step.ranks, None
        patience = mark_patience(self._step.trainer, self._step.rates)
        self._unrated = Extras(copy.deepcopy(self._trends), others, patience, self._age)
        try:
            self._snapshots.take(self.clock, scan, self._unrated, self._calm_until)
        except (OSError, RuntimeError, MemoryError) as error:
            failure = repr(error)
        if ranks.several and ranks.sum([float(failure is not None)])[0]:
            # All ranks must keep the same snapshots, or a rollback would take them to different steps.
            common = set.intersection(*map(set, ranks.gather(self._snapshots.clocks)))
            self._snapshots.kept = [snapshot for snapshot in self._snapshots.kept if snapshot.clock in common]
            failure = ranks.first_text(failure)
        if failure and not self._snapshot_failed:
            effect = "would go further back" if self._snapshots.kept else "is not possible"
            message = compose(
                f"could not take a snapshot. Until one succeeds, a rollback {effect}.",
                cause=failure,
                try_="free some memory or disk space, or lower max_snapshots.",
            )
            self._step.reporter.report("snapshot_failed", "alert", message, {})
        self._snapshot_failed = failure is not None
        return failure is None
