"""The record of one event, which shows a sample's text only where its form says that it is no content.

- A string in a batch is shown if it is a path that exists or has a data file's extension; a UUID or a zero-padded
  counter; or one word with a digit, in a field such as ``id``, unless it is written like a date or a personal number.
- A mapping's key is shown if it is a field name, as one lower-case word passes for, or an integer under 1,000. A
  sampler's key is if it is numbers, a path, or one word with a digit. Others become ``<key 2>`` or ``sha256-...``.
- An error keeps paths, identifiers, shapes, sizes, devices, types, whole numbers of up to six digits, and the strings
  in the code that raised it. Text that a compiled library puts there without quotes may pass for its wording.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from lightning_stability.util.text import printable

FORMAT = 1
_CONTINUED = "\n" + " " * 9  # under the text of a labelled line

Detail = str | int | float | bool | None


@dataclass(frozen=True, kw_only=True)
class Incident:
    """One event, as written to ``stability/incidents.jsonl`` and handed to ``on_incident``.

    The kinds, with their actions in parentheses and then their details:

    - ``nonfinite_loss``, ``nonfinite_gradient``, ``nonfinite_buffer``, ``numerical_exception``, ``listed_exception``
      (skip, salvage): a bad batch. ``first_batch`` is the first that was undone, ``cause`` is one line that is the same
      each time that cause strikes, and ``saved`` is the file that reproduces it. As alerts, the first three mean that
      the update was made in spite of one batch's loss, that nothing skipped the gradients, and that the buffer is now
      taken as intended.
    - ``unreadable_sample``, ``nonfinite_input``, ``known_bad_sample``, ``no_loss`` (salvage): samples, or a rank's
      batch that gave no loss, were left out.
    - ``worker_died`` (restart): a DataLoader's workers were replaced. ``cause`` has the signal.
    - ``no_samples``, ``short_batch`` (skip): nothing was left of a step's batches, or so little that it raised.
    - ``bad_validation_samples`` (salvage), ``bad_validation_set`` (alert): ``left_out``, of so many ``samples``.
    - ``nonfinite_validation`` (alert): the names of the ``values``, and the first ``batch`` that gave one.
    - ``nonfinite_state``, ``interrupted_update``, ``divergence``, ``collapse`` (rollback, or stop if none can help):
      ``restored_step``. The last two may be alerts, and a collapse may name a ``submodule``.
    - ``learning_rate`` (rescale, or alert if the fit ended first). It and the four above may have ``lr_scale``, the
      factor on the schedule from now on, or the lowest if parameter groups differ; ``suggested_lr``, for the first
      group; ``suggested_lrs``, as text, if there are several; and ``trial_steps``.
    - ``not_in_optimizer``, ``no_gradient``, ``never_updated``, ``frozen_but_changing``, ``zero_learning_rate``,
      ``schedule_interval``, ``gradients_not_cleared``, ``broadcast_loss``, ``probabilities_as_logits``,
      ``batch_norm_statistics``, ``dropout_in_validation``, ``repeated_data``, ``repeated_augmentation`` (alert): the
      ``subject``, which is the weights, the line or the object at fault.
    - ``unreadable_state`` (alert): the number of ``tensors`` of a class that hides its values.
    - ``loss_after_resume`` (alert): ``loss_before``, ``loss_after``.
    - ``snapshot_failed``, ``snapshot_missing`` (alert): the second has the missing snapshot's ``trusted_step``.
    - ``gradient_spike`` (clip, or alert if the method let it through): ``norm``, ``usual_norm``, ``norm_after``, and
      the ``parameter`` with the largest norm.
    - ``heavy_clipping`` (alert): the ``share`` of the gradient that this ``method`` removed over so many ``steps``.
    - ``forward_overflow`` (skip, fallback), ``fp16_retry`` (switchback): the ``precision`` now in use.
    - ``frequent_overflows``, ``gradient_underflow``, ``update_underflow`` (alert): the ``share``, from 0 to 1, of
      steps, gradients or updates that are lost.
    - ``collapsed_loss_scale`` (alert): the ``loss_scale`` that the fit began with, before it was lifted.
    - ``memory_growth`` (alert), ``memory_near_limit`` (alert, checkpoint, stop): ``pool``, ``cause``, ``path``,
      ``bytes_per_step``, ``steps_left``, ``seconds_left``, ``room_bytes``, ``limit_bytes``, ``in_validation``.
      ``memory_peaks`` and ``shared_memory_low`` (alert) have the last three, and the first also ``pool``, ``cause`` and
      ``largest_input``. ``memory/cause.py`` lists the pools and causes.
    - ``out_of_memory``: a split has ``cause``, ``split``, ``batch``, ``rows``, ``piece_rows``, ``suggested_batch_size``
      and in training ``suggested_accumulate_grad_batches``; a salvage has ``rows_left_out``; a skip has ``batch``,
      ``first_batch``, and memory figures such as ``host_bytes``. It is a stop if an update is left half made.
    - ``shrinking_pieces`` (alert): the input elements that ``fitted``, and that are now ``failing``.
    - ``inexact_pieces`` (alert): the relative ``error``, if it could be measured.
    - ``stall`` (alert, stop): the ``seconds`` without progress, and the awaited ``rank``. ``deadlock`` (stop).
    - ``uneven_data`` (cutoff, or stop if a rank has too few batches for one step): the ``stage`` that was ended, the
      ``batches_left``, and the ``rank`` that had fewest.
    - ``replica_drift`` (alert): the number of ``parameters``, and their largest ``difference``.
    - ``onednn_off``, ``memory_unreadable`` (alert); ``invalid_precision_setting`` (alert, stop).
    - ``skip_budget``, ``rollback_budget``, ``out_of_memory_budget``, ``invalid_learning_rate``, ``device_lost``,
      ``rank_failed`` (stop).
    - ``exception`` (stop): an error, whose type is the ``cause``, is raised after this.

    A ``skip`` undoes a step, and a ``salvage`` goes on without some samples. A ``split`` runs a batch in micro-batches.
    A ``rollback`` restores a snapshot, and a ``rescale`` moves the learning rate. A ``fallback`` leaves fp16, and a
    ``switchback`` returns. A ``cutoff`` ends an epoch or a validation on all ranks. An ``alert`` changes nothing.
    In a fit that is only watched, each is an alert, and ``would`` is the action that it stands for.

    A stop has the ``checkpoint`` to resume from, or ``None``. On several ranks, ``rank`` is the one where it began, if
    that is known. In the file, a non-finite number is written as a string.

    Attributes:
        step: The Trainer's ``global_step`` when the batch began.
        epoch: The Trainer's ``current_epoch``.
        kind: What went wrong, such as ``"nonfinite_loss"``.
        action: What was done about it, such as ``"skip"``, ``"rollback"``, ``"alert"`` or ``"stop"``.
        message: The whole story, for a person.
        time: Seconds since the Unix epoch.
        details: Plain values that depend on the kind.
        run: The run's name in W&B or MLflow, or else the end of its log directory; and then ``/run-2`` or the
            like, if that directory held a run already. Older files lack it.
    """

    step: int
    epoch: int
    kind: str
    action: str
    message: str
    time: float
    details: Mapping[str, Detail] = field(default_factory=dict, hash=False)
    run: str = ""


def to_json(incident: Incident) -> str:
    """One line of strict JSON, which has no NaN or infinity: those become strings."""
    record = {"format": FORMAT, **asdict(incident)}
    record["details"] = {
        key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in incident.details.items()
    }
    return json.dumps(record, allow_nan=False)


def compose(headline: str, **lines: str | None) -> str:
    """A message in the house style: a headline, then labelled lines such as ``cause`` and ``try_``.

    The parts may quote users' text. Control characters are spelled out, and a part's own further lines are indented.
    """
    labelled = (f"  {label.rstrip('_') + ':':<6} {text}" for label, text in lines.items() if text)
    return "\n".join(printable(part).replace("\n", _CONTINUED) for part in (headline, *labelled))
