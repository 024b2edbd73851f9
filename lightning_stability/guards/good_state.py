"""What the run looked like when it was last well: its losses, its weights' sizes, and snapshots to go back to."""

import copy
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lightning_stability.diagnosis.comparison import Blame, compare
from lightning_stability.policies.divergence import (
    GROWTH_WITH_A_HIGH_LOSS,
    LossTrend,
    block_length,
    growth_is_damage,
    largest_growth,
)
from lightning_stability.policies.escalation import choose_target
from lightning_stability.reporting.incident import compose
from lightning_stability.state.health import Scan
from lightning_stability.state.snapshots import Snapshot, Snapshots
from lightning_stability.step.coordinator import GuardedStep
from lightning_stability.step.measure import Reading

_TRIAL = range(16, 300)  # steps after the rollback


class GoodState:
    """Time here is ``clock``, which counts windows. ``global_step`` will not do: it counts each optimizer."""

    def __init__(self, step: GuardedStep, snapshots: Snapshots, snapshot_every: int) -> None:
        self._step = step
        self._snapshots = snapshots
        self._snapshot_every = snapshot_every
        self.clock = 0
        self.updates = 0
        self._trends: defaultdict[int, LossTrend] = defaultdict(LossTrend)  # by optimizer
        self._reference = Scan()  # the weights when the losses were last calm
        self._last_good = 0  # the state at this time went on to make a good step
        self._calm_until = 0  # no loss had begun to climb by this time
        self._outlier_at = -math.inf
        self._recent: deque[tuple[int, float, float]] = deque(maxlen=12)  # optimizer, loss, gradient norm
        self._on_trial: tuple[int, dict[str, float], defaultdict[int, LossTrend]] | None = None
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
        concerns = [self._trends[r.optimizer].observe(r.loss) for r in readings if r.loss is not None]
        self._recent += ((r.optimizer, r.loss, r.norm) for r in readings if r.loss is not None)
        return any(concerns)

    @property
    def concerned(self) -> bool:
        return any(trend.streak for trend in self._trends.values())

    @property
    def review_due(self) -> bool:
        return self._block_left <= 0 or (self._snapshot_left <= 0 and not self.concerned) or self.updates == 1

    def review(self, scan: Scan) -> None:
        """Move on with a state in which ``scan`` found nothing wrong."""
        if self.updates == 1 and any(self._step.ranks.gather(bool(scan.norms.keys() - self._reference.norms.keys()))):
            self._snapshots.kept.clear()  # lazy layers had no values before the first batch
            self.begin_from(scan)
        if self._block_left <= 0:
            calm = [trend.close_block() for trend in self._trends.values()]
            if all(calm):
                # A climb may begin late in a block and not yet move its median, so only its start is known to be calm.
                self._reference, self._calm_until = scan, self._block_began
            self._block_began, self._block_left = self.clock, block_length(self.updates)
        if self._snapshot_left <= 0 and not self.concerned:
            self._take_snapshot(scan)

    def growth(self, scan: Scan) -> tuple[float, str]:
        return largest_growth(self._reference.sizes, scan.sizes)

    def runaway(self, scan: Scan) -> str | None:
        """Describe a weight that has grown so much that no other evidence is needed."""
        growth, name = self.growth(scan)
        damaged = growth_is_damage(growth, self.updates, self._trends.values())
        return f"the parameter {name} had grown {growth:.3g}x" if damaged else None

    def thrashing(self, scan: Scan) -> str | None:
        """Soon after a divergence: weights that have run away again, for a loss that has not halved.

        A rate just below the one that explodes can look calm and learn nothing.
        """
        if self._on_trial is None or self._block_left > 0 or self.clock - self._on_trial[0] not in _TRIAL:
            return None
        _, sizes, trends = self._on_trial
        growth, name = largest_growth(sizes, scan.sizes)
        learning = any(trend.halved_since(trends[index]) for index, trend in self._trends.items())
        if growth < GROWTH_WITH_A_HIGH_LOSS or learning:
            return None
        return f"Since the last rollback {name} has grown {growth:.3g}x again, and the loss has not halved."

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
        if not self._snapshots.kept:
            return Blame.UNKNOWN
        earlier = self._snapshots.kept[choose_target(self._snapshots.clocks, self._calm_until)]
        blame = compare(self._step.replayer.last_batch, self._step.ranks, self._snapshots, earlier, scan, self._trends)
        if Blame.OUTLIER in blame:
            self._outlier_at = self.clock
        # The harm that an outlier did may take a step or two to show.
        return blame | Blame.OUTLIER if self.clock - self._outlier_at <= 2 else blame

    def restore(self, scan: Scan, *, before_the_climb: bool, further_back: bool, on_trial: bool) -> Snapshot:
        good_until = self._calm_until if before_the_climb or self.concerned else self._last_good
        index = choose_target(self._snapshots.clocks, good_until, further_back=further_back)
        with self._step.rewinding():
            snapshot = self._snapshots.rewind(index, scan)
        self._recent.clear()
        trends, others = snapshot.extras
        self._on_trial = (self.clock, snapshot.scan.sizes, copy.deepcopy(trends)) if on_trial else None
        for guard, state in others.items():
            guard.rewind(state)
        self._trends, self._reference = copy.deepcopy(trends), snapshot.scan
        self._last_good = self._calm_until = snapshot.clock
        self._block_began, self._block_left = self.clock, block_length(0)
        self._snapshot_left = self._snapshot_every
        return snapshot

    def _take_snapshot(self, scan: Scan) -> None:
        self._snapshot_left = self._snapshot_every
        others = {guard: guard.state_dict() for guard in self._step.guards if not guard.restores_state}
        ranks, failure = self._step.ranks, None
        try:
            self._snapshots.take(self.clock, scan, (copy.deepcopy(self._trends), others), self._calm_until)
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
