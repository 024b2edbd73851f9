"""Undoing what a batch has recorded: logged values, and torchmetrics states."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from lightning_stability.compat.logs import (
    SavedLogs,
    compute_groups_merged,
    metric_states,
    metric_updated,
    on_device_of,
    unshare_compute_groups,
)
from lightning_stability.tensors.values import overwrite


class SavedRecords:
    """The logged values, and the metrics that it has been told to ``follow``."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._metrics: dict[int, _SavedMetric] = {}
        self.logs = SavedLogs(trainer)

    def follow(self, metrics: Sequence[Metric | MetricCollection]) -> None:
        """To be followed by a ``save``."""
        self._metrics = {id(m): self._metrics.get(id(m)) or _SavedMetric(m) for m in metrics}

    def save(self) -> None:
        self.logs = SavedLogs(self._trainer)
        for metric in self._metrics.values():
            metric.save()

    def restore(self) -> None:
        self.logs.restore()
        for metric in self._metrics.values():
            metric.restore()

    def leave_out_nonfinite(self, when: Tensor) -> None:
        self.logs.leave_out_nonfinite(when)
        for metric in self._metrics.values():
            metric.leave_out_nonfinite(when)

    def restore_hooks_records(self, rerun_from: "SavedRecords") -> None:
        """Restore what a run of ``training_step`` alone, begun at that other save, has not recorded anew."""
        self.logs.restore_hooks_values()
        for key, metric in self._metrics.items():
            if key in rerun_from._metrics and not rerun_from._metrics[key].moved():
                metric.restore()

    def carry_over(self, since: "SavedRecords") -> None:
        """What has been recorded ``since`` that later save is to stay, whatever becomes of the rest."""
        self.logs.carry_over(since.logs)
        for key, metric in self._metrics.items():
            if since._metrics[key].moved():
                metric.save()


class _SavedMetric:
    """One metric or collection. Saving it again costs nothing for states that have not changed."""

    def __init__(self, metric: Metric | MetricCollection) -> None:
        self._metric = metric
        self._attributes: dict[str, Any] = {}
        self._states: dict[str, Any] = {}

    def save(self) -> None:
        before, now = self._attributes, vars(self._metric).copy()
        self._attributes = now
        if isinstance(self._metric, MetricCollection):
            unshare_compute_groups(now)
            return
        updated = metric_updated(before, now)
        for name in metric_states(now):
            state = now.get(name)
            if isinstance(state, list):
                self._save_list(name, state)
            elif isinstance(state, Tensor) and (updated or state is not before.get(name)):
                self._states[name] = state.detach().clone()

    def restore(self) -> None:
        live = vars(self._metric)
        live.update(self._attributes)
        if isinstance(self._metric, MetricCollection):  # or a merge would reach what is saved
            unshare_compute_groups(live)
        for name, saved in self._states.items():
            if isinstance(saved, list):
                live[name][:] = saved
            else:
                overwrite(live[name], saved)

    def moved(self) -> bool:
        """Whether it was updated or reset since."""
        before, now = self._attributes, vars(self._metric)
        if isinstance(self._metric, MetricCollection):
            return compute_groups_merged(before, now)
        replaced = any(now.get(name) is not before.get(name) for name in metric_states(now))
        return replaced or metric_updated(before, now)

    def leave_out_nonfinite(self, when: Tensor) -> None:
        """If ``when`` holds and a state has turned non-finite since, restore the sums, without a wait."""
        live = vars(self._metric)
        pairs: list[tuple[Any, Tensor]] = [
            (live.get(name), saved) for name, saved in self._states.items() if isinstance(saved, Tensor)
        ]
        pairs = [(now, saved) for now, saved in pairs if isinstance(now, Tensor) and now.shape == saved.shape]
        floating = [(now, saved) for now, saved in pairs if now.is_floating_point()]
        if not floating or not self.moved():
            return
        with torch.no_grad():
            flags = [(~now.isfinite() & (now != saved.to(now.device))).any() for now, saved in floating]
            spoiled = reduce(operator.or_, flags) & on_device_of(flags[0], when)
            for now, saved in pairs:
                overwrite(now, torch.where(on_device_of(now, spoiled), saved.to(now.device), now))

    def _save_list(self, name: str, state: list[Any]) -> None:
        # A copy of the list, because `reset` and `forward` clear it in place; extended, because it grows all epoch.
        saved = self._states.get(name)
        if isinstance(saved, list) and 0 < len(saved) <= len(state) and state[len(saved) - 1] is saved[-1]:
            saved += state[len(saved) :]
        else:
            self._states[name] = list(state)
