"""Writing once what each part of a batch has written: a counter gains their sum, and a teacher moves one step.

A place is seen in two ways, since ``n += len(x)`` adds up by its change, and ``n = len(x)`` by its value.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torchmetrics.aggregation import BaseAggregator
from torchmetrics.wrappers import Running

from lightning_stability.compat.logs import keeps_an_extreme, sums_scores
from lightning_stability.replay.parts.reductions import Part, Reductions, as_tensor, is_numeric, like, merge
from lightning_stability.state.writes import SMALL, Write


def add_written_values(passes: Sequence[Part]) -> dict[object, list[Write | None]]:
    """Put them among each pass's values. Return, by place, each pass's write."""
    by_place: list[dict[object, Write]] = [{write.place: write for write in run.writes} for run in passes]
    places = {place: [own.get(place) for own in by_place] for own in by_place for place in own}
    for run in passes:
        run.values["writes"] = {}
    for place, writes in places.items():
        for run, seen in zip(passes, _views(writes), strict=True):
            run.values["writes"][place] = seen
    return places


def _views(writes: list[Write | None]) -> list[dict[str, Any]]:
    first = next(filter(None, writes))
    unwritten = [] if first.before is None and type(first.after) is list else first.before
    views = [{"value": unwritten if write is None else write.after} for write in writes]
    is_large_and_alike = all(view["value"] is first.after for view in views) and _size(first.after) > SMALL
    if is_large_and_alike or not all(map(_has_a_change, filter(None, writes))):
        return views
    changes = [as_tensor(each.after).cpu() - as_tensor(each.before).cpu() if each else None for each in writes]
    none = 0 * next(change for change in changes if change is not None)
    return [view | {"change": none if change is None else change} for view, change in zip(views, changes, strict=True)]


def _size(value: object) -> int:
    return value.numel() if isinstance(value, Tensor) else 0


def _has_a_change(write: Write) -> bool:
    if not (is_numeric(write.before) and is_numeric(write.after)):
        return False
    before, after = as_tensor(write.before), as_tensor(write.after)
    signed = all(each.dtype.is_signed and not each.is_sparse for each in (before, after))
    return signed and before.shape == after.shape and bool(before.isfinite().all())


def way_to_add(place: object, reductions: Reductions, *, has_a_change: bool | None = None) -> str | None:
    """The view in which the parts' writes add up, if there is one."""
    change, value = (("writes", place, view) for view in ("change", "value"))
    if has_a_change is None:
        has_a_change = bool(reductions.kinds_under(change))
    if has_a_change and reductions.hold_under(change):
        return "change"
    return "value" if reductions.hold_under(value) and (not has_a_change or reductions.kinds_under(value)) else None


def commit_writes(passes: Sequence[Part], reductions: Reductions) -> list[Write]:
    """Return those that may not add up. There a list gets all their items, and another place the last value."""
    unproven = []
    for place, writes in add_written_values(passes).items():
        made, views = list(filter(None, writes)), [(run, run.values["writes"][place]) for run in passes]
        first, path = made[0], ("writes", place)
        if first.kind == "metric" and _counts_samples(first.holder):
            unproven += [first] * _depends_on_its_batch(first, reductions)
            continue
        if first.kind == "metric" and _hides_what_it_is_given(first.holder):
            unproven += [first] * (len(passes) > 1)
            continue
        merged = {
            way: merge(reductions, [(run, view[way]) for run, view in views], (*path, way)) for way in views[0][1]
        }
        way = way_to_add(place, reductions, has_a_change="change" in merged)
        if first.kind == "metric":  # it has kept its own account, which is right unless it was given means
            own_way = "value" if first.before is None else "change"
            unproven += [first] * reductions.fail_under((*path, own_way))
            if way != own_way or "mean" not in reductions.kinds_under((*path, way)):
                continue
        if way is None:
            unproven.append(first)
            is_list = first.kind == "list" and isinstance(first.after, list)
            first.put([item for write in made for item in write.after] if is_list else made[-1].after)
        else:
            first.put(_changed(first, merged[way]) if way == "change" else merged[way])
    return unproven


def _counts_samples(metric: object) -> bool:
    """torchmetrics' own keep their account by sample, unless they aggregate their input or count calls."""
    return type(metric).__module__.startswith("torchmetrics.") and not isinstance(metric, BaseAggregator | Running)


def _depends_on_its_batch(state: Write, reductions: Reductions) -> bool:
    """As SSIM's scores do on the batch's range of values, or a list does that gains one entry for each batch.

    Running statistics, as of a correlation, follow no reduction. Nor do the counts of a step that draws random numbers.
    """
    value, change = (("writes", state.place, view) for view in ("value", "change"))
    if state.before is None:
        return reductions.fail_under(value) or not reductions.kinds_under(value) <= {"joined"}
    if not (state.after.is_floating_point() or reductions.noisy):
        return reductions.fail_under(change) or not reductions.kinds_under(change) <= {"sum"}
    return sums_scores(state.holder, state.place[-1]) and reductions.fail_under(change)


def _hides_what_it_is_given(metric: Any) -> bool:
    """A window of calls forgets parts. And an extreme does not show whether it was given rows, or each part's mean."""
    return isinstance(metric, Running) or keeps_an_extreme(metric)


def _changed(write: Write, change: Tensor) -> Any:
    total, after = as_tensor(write.before).cpu() + change, as_tensor(write.after)
    return like(write.after, total.to(after.dtype if after.is_floating_point() else total.dtype).to(after.device))
