"""Gathering the ``Evidence`` that the rules judge: of damage, a bad batch, a high loss, or a quiet divergence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from lightning_stability.compat.pytorch import local
from lightning_stability.diagnosis.faults import Fault, NonFiniteGradient
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.engine.bad_batches import BadBatches
from lightning_stability.rollback.blame import Blame
from lightning_stability.rollback.collapse import CollapseWatch
from lightning_stability.rollback.divergence import BRISK_GROWTH, SUSPICIOUS_GROWTH, Growth, is_reckless
from lightning_stability.rollback.history import History
from lightning_stability.rollback.rules import Evidence
from lightning_stability.rollback.trials import Trials
from lightning_stability.state.health import Scan
from lightning_stability.tensors.gradient_stats import GradientStats
from lightning_stability.tensors.norms import read

_LONG_RUN = 8  # bad batches in a row, and each doubling of that, are worth a replay on earlier weights
_STEADY_PULL = 24  # steps in a row; momentum alone carries a value past its target for several
_RECENT = 300  # steps within which growth counts as brisk
_MOST_CUTS = 2  # for a model that collapses each time: the fault is then elsewhere

# After a sign has come to nothing, it is passed over for a while, since trials cost steps.
_RESTS = {"spiked": 8, "stalled": 100, "fading": 24, "dead": 100}  # steps, and four times as long each next time
_CLEARLY_WORSE, _GROWN_AGAIN = 0.25, 2.0  # a rise of the loss by this share, or this much more growth, ends the rest

_AFTER_A_DRIFT = "fix the cause that the skips name. Pass a learned value that must stay positive through softplus."


class Examiner:
    """Each method gives ``None`` if there is nothing to judge. All but ``doubts`` are called on all ranks together."""

    def __init__(
        self, ranks: Ranks, bad_batches: BadBatches, history: History, watch: CollapseWatch, trials: Trials
    ) -> None:
        self._ranks, self._bad_batches = ranks, bad_batches
        self._history, self._watch, self._trials = history, watch, trials
        self._pulls = self._pull_due = 0  # the steps in a row that have pulled the weights back, and when to look next
        self._rests = dict(_RESTS)
        self._cleared: dict[str, tuple[int, Evidence]] = {}  # by sign: the end of its rest, and what came to nothing

    def of_damage(self, scan: Scan, fault: Fault | None) -> Evidence | None:
        """What is plainly wrong with the state, whatever the loss says."""
        if (damage := scan.describe() if scan.broken else self._history.runaway(scan)) is None:
            return None
        symptom = "" if fault is None else fault.describe()
        what = symptom if damage in symptom else f"{symptom} {damage[0].upper()}{damage[1:]}.".lstrip()
        return Evidence(what, broken=bool(scan.broken), runaway=not scan.broken, high_for=self._history.streak)

    def of_fault(self, scan: Scan, fault: Fault, in_a_row: int, *, interrupted: bool) -> Evidence | None:
        """How a state that is not plainly damaged may be behind the last of so many bad batches ``in_a_row``."""
        if interrupted:
            return Evidence(f"{fault.describe()} The optimizer had begun its update.", interrupted=True)
        if not fault.numerical:
            return None
        growth, high_for = self._history.growth(scan), self._history.streak
        # Not while the loss is finite and calm: a run that has learned its way to a root of zero would do so again.
        telling = high_for > 0 or not isinstance(fault, NonFiniteGradient)
        long_run = telling and in_a_row >= _LONG_RUN and in_a_row.bit_count() == 1
        what = f"{fault.describe()} {growth}."
        evidence = Evidence(what, growth=growth.factor, high_for=high_for, bad_batch=True, long_run=long_run)
        if evidence.grown or self._began_recklessly(growth.factor):
            return evidence
        what = f"{fault.describe()} Earlier weights handle the same batch well."  # as when a variance has gone negative
        return replace(evidence, what=what, advice=self._bad_batches.skips.last_remedy or _AFTER_A_DRIFT)

    def of_high_loss(self, scan: Scan) -> Evidence | None:
        history = self._history
        if not history.concerned:
            return None
        growth, drifted = history.growth(scan), self._pulls >= _STEADY_PULL and history.clock == self._pull_due - 1
        what, moving_target = f"{history.describe_climb()}, and {growth}.", history.has_only_climbed and not drifted
        return Evidence(what, growth=growth.factor, high_for=history.streak, moving_target=moving_target)

    def follow_climb(self, gradient_stats: Sequence[GradientStats]) -> None:
        """Tell weights that have drifted from weights that follow a moving target, after an update in a slow climb.

        Earlier weights have the lower loss either way. But if they are really better, each gradient asks for the grown
        weights to shrink. A value function's asks for more growth, or for either by turns. After such a step this
        rests, so a run whose loss is high by design pays little.
        """
        if (now := self._history.clock) < self._pull_due:
            return
        with torch.no_grad():
            pairs = [
                (local(p), local(p.grad)) for each in gradient_stats for p in each.parameters if p.grad is not None
            ]
            dense = [(weight, gradient) for weight, gradient in pairs if gradient.layout is torch.strided]
            products = [(weight.conj() * gradient).real.sum(dtype=torch.float32) for weight, gradient in dense]
        if self._ranks.sum([sum(read(products))])[0] > 0:
            self._pulls, self._pull_due = self._pulls + 1 if now == self._pull_due else 1, now + 1
        else:
            self._pulls, self._pull_due = 0, now + _STEADY_PULL

    def replayed(self, evidence: Evidence, scan: Scan) -> Evidence | None:
        """Add what the batch in hand gives on earlier weights, unless its own input explains a fault."""
        if evidence.bad_batch and self._bad_batches.nonfinite_input():
            return None
        history, blame = self._history, self._history.blame(scan)
        growth = history.growth(scan, beyond_ordinary=True).factor if Blame.UNKNOWN in blame else 0.0
        return replace(
            evidence,
            replayed=True,
            worse=Blame.WEIGHTS in blame,
            outlier=Blame.OUTLIER in blame,
            unreplayed_growth=growth,
            reckless=self._began_recklessly(growth),
            precedents=self._precedents(),
            lr_proven=history.lr_is_proven(),
        )

    def of_block(self, scan: Scan) -> Evidence | None:
        """The signs of a divergence that is too quiet to make a loss high, or of a collapse, as a block ends."""
        if (evidence := self._quiet_signs(scan)) is None or evidence.moving_target:
            return None
        if (fresh := self._worth_a_trial(evidence)) is None and not evidence.blocks_up:
            return None
        found = fresh if self._trials.possible() else self._quiet_signs(scan, untried=True)
        return found and replace(found, alone=self._history.growth(scan).alone, lr_proven=self._history.lr_is_proven())

    def doubts(self, scan: Scan) -> str | None:
        """Words for any signs of trouble that there are, even in the middle of a block."""
        if (high := self.of_high_loss(scan)) is not None and high.tripled:
            return high.what
        evidence, watch = self._quiet_signs(scan), self._watch
        if not watch.well:
            return watch.describe() if watch.dead_end is not None or (evidence and evidence.brisk) else None
        return evidence.what if evidence and self._worth_a_trial(evidence) else None

    def rest(self, cleared: Evidence) -> None:
        """Trials have found nothing behind these signs."""
        for sign, length in self._rests.items():
            if getattr(cleared, sign):
                self._cleared[sign], self._rests[sign] = (self._history.clock + length, cleared), 4 * length

    def _worth_a_trial(self, evidence: Evidence) -> Evidence | None:
        """With only those signs that have not lately come to nothing, if there are any."""
        fresh: dict[str, Any] = {sign: getattr(evidence, sign) for sign in _RESTS}
        for sign, (until, cleared) in self._cleared.items():
            worse = evidence.loss > cleared.loss + _CLEARLY_WORSE * abs(cleared.loss)
            fresh[sign] &= self._history.clock >= until or worse or evidence.growth > _GROWN_AGAIN * cleared.growth
        fresh["stalled"] &= self._trials.could_beat(evidence.loss)
        return replace(evidence, **fresh) if any(fresh.values()) else None

    def _precedents(self) -> int:
        return self._history.rise_is_precedented(1) + self._history.rise_is_precedented(2)

    def _began_recklessly(self, growth: float) -> bool:
        """Whether a few updates account for that growth of a weight, with no gain to show for it."""
        age, trends = self._history.age, self._history.trends.values()
        gained = age > 1 and any(trend.has_fallen for trend in trends)  # no loss has yet shown what the last update did
        return growth >= SUSPICIOUS_GROWTH and is_reckless(age, growth) and not gained

    def _quiet_signs(self, scan: Scan, *, untried: bool = False) -> Evidence | None:
        """If they must go ``untried``, only growth beyond an ordinary size counts."""
        history, watch = self._history, self._watch
        if (target := history.target) is None or not history.trends:
            return None
        steps, in_full = history.clock - target.clock, Growth(target.scan.sizes, scan.sizes)
        before = history.ordinary(target.scan.sizes) if untried else target.scan.sizes
        growth = Growth(before, scan.sizes)
        brisk = steps <= _RECENT and growth.is_shared(BRISK_GROWTH)
        if watch.well and not brisk:
            return None
        fast = brisk and growth.factor >= SUSPICIOUS_GROWTH
        reckless = fast and is_reckless(steps, Growth(history.ordinary(before), scan.sizes).factor)

        trends, earlier = history.trends.values(), history.trends_at(target)
        pairs, rivals = [(trend, earlier[index]) for index, trend in history.trends.items()], len(trends) > 1
        ranked = [(now.blocks_above(then, rivals=rivals), now) for now, then in pairs]
        blocks_up, worst = max(ranked, key=lambda pair: (pair[0], pair[1].median))
        leapt = history.leap_at >= target.clock  # then an outlier has set the run back, and not the learning rate
        stalled = fast and not leapt and all(now.stalled_since(then, steps, growth.factor) for now, then in pairs)
        climbing = [trend for trend in trends if trend.has_only_climbed]
        climbs = any(trend.has_outgrown_its_start or (untried and trend.is_high(trend.median)) for trend in climbing)

        dead_end = None if watch.well else watch.dead_end
        # Gradients fade in healthy runs too, so that counts only if weights grow briskly or the loss is up. One tensor
        # that grows alone upsets the shares as well, and no learning rate is behind that.
        upset = in_full.factor >= BRISK_GROWTH and not in_full.is_shared(BRISK_GROWTH)
        collapsing = not watch.well and (dead_end is not None or brisk or (blocks_up > 0 and not upset))

        bump = max(trend.bump for trend in trends)
        sign = f"rose, and has stayed at about {worst.median:.3g}" if blocks_up == 2 else "did not fall much"
        sign = f"jumped to {bump[0]:.3g}, with {bump[1]:.3g}x the usual gradient norm" if bump else sign
        what = f"In {steps} steps, {in_full} and the loss {sign}."
        if collapsing:
            what = f"{watch.describe()} {what}" if brisk else watch.describe()
        return Evidence(
            what=what,
            growth=growth.factor,
            reckless=reckless,
            moving_target=climbs and dead_end is None and not reckless,
            precedents=self._precedents(),
            loss=worst.median,
            level=worst.level or 0.0,
            brisk=brisk,
            spiked=fast and bool(bump),
            stalled=stalled,
            fading=collapsing and dead_end is None,
            dead=dead_end is not None and dead_end.input_size is None and len(watch.cuts) < _MOST_CUTS,
            blocks_up=blocks_up,
            leapt=leapt,
            untried=untried,
            age=history.age,
            halved=all(trend.has_halved for trend in trends),
            jumped=watch.jumped,
            steady=all(trend.has_steady_norms for trend in trends),
            new_data=history.good_until(before_the_climb=True) < watch.new_data_at,
            rivals_are_well=rivals and watch.well,
            faded_by=min(watch.fading, watch.faded_before),
            dead_for=watch.dead_for,
            has_own_alert=watch.dead_end is not None or watch.given_up,
        )
