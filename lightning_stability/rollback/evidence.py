"""Gathering the ``Evidence`` of a divergence that is too quiet to make a loss high, or of a collapse."""

from lightning_stability.rollback.collapse import CollapseWatch
from lightning_stability.rollback.divergence import BRISK_GROWTH, SUSPICIOUS_GROWTH, Growth, is_reckless
from lightning_stability.rollback.history import History
from lightning_stability.rollback.rules import Evidence
from lightning_stability.state.health import Scan

_RECENT = 300  # steps within which growth counts as brisk
_MOST_CUTS = 2  # for a model that collapses each time: the fault is then elsewhere


def gather(history: History, watch: CollapseWatch, scan: Scan, *, untried: bool = False) -> Evidence | None:
    """There is none while the gradients are well and no weights have grown briskly.

    If it must go ``untried``, only growth beyond an ordinary size counts. Only then is this a collective.
    """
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
    climbs = any(t.has_outgrown_its_start or (untried and t.has_only_climbed and t.is_high(t.median)) for t in trends)

    dead_end = None if watch.well else watch.dead_end
    # Gradients fade in healthy runs too, so that counts only if weights grow briskly or the loss is up. One tensor
    # that grows alone upsets the shares as well, and no learning rate is behind that.
    alone = in_full.factor >= BRISK_GROWTH and not in_full.is_shared(BRISK_GROWTH)
    collapsing = not watch.well and (dead_end is not None or brisk or (blocks_up > 0 and not alone))

    bump = max(trend.bump for trend in trends)
    sign = f"rose, and has stayed at about {worst.median:.3g}" if blocks_up == 2 else "did not fall much"
    sign = f"jumped to {bump[0]:.3g}, with {bump[1]:.3g}x the usual gradient norm" if bump else sign
    what = f"In {steps} steps, {in_full} and the loss {sign}."
    if collapsing:
        what = f"{watch.describe()} {what}" if brisk else watch.describe()
    return Evidence(
        what=what,
        loss=worst.median,
        level=worst.level or 0.0,
        growth=growth.factor,
        brisk=brisk,
        spiked=fast and bool(bump),
        stalled=stalled,
        blocks_up=blocks_up,
        leapt=leapt,
        fading=collapsing and dead_end is None,
        dead=dead_end is not None and dead_end.input_size is None and len(watch.cuts) < _MOST_CUTS,
        reckless=reckless,
        moving_target=climbs and dead_end is None and not reckless,
        age=history.age,
        halved=all(trend.has_halved for trend in trends),
        jumped=watch.jumped,
        precedented=history.rise_is_precedented(2),
        new_data=history.good_until(before_the_climb=True) < watch.new_data_at,
        rivals_are_well=rivals and watch.well,
        faded_by=min(watch.fading, watch.faded_before),
        dead_for=watch.dead_for,
        has_own_alert=watch.dead_end is not None or watch.given_up,
        lr_proven=untried and history.lr_is_proven(),
    )
