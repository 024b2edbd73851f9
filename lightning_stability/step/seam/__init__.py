"""Every use of the private API of Lightning and torchmetrics, and most uses of torch's.

``tests/test_seam.py`` pins the facts that these functions rely on, and ``missing`` checks an installed release.
"""

from lightning_stability.step.seam.logs import (
    LoggedValues,
    SyncedLogs,
    logger_step,
    logs_this_step,
    metric_states,
    metric_updated,
    unshare_compute_groups,
)
from lightning_stability.step.seam.patching import replaced
from lightning_stability.step.seam.pytorch import (
    MODULE_TABLES,
    LoaderInternals,
    collectives_made,
    fsdp1_shards,
    holds_hooks,
    local,
    node_number,
    saved_tensor_names,
    scheduler_parts,
    sparse_values,
    takes_step_hooks,
    tensor_hooks,
    without_step_hooks,
    without_subclass_code,
)
from lightning_stability.step.seam.trainer import (
    accumulating,
    at_global_step,
    autocasting_to,
    batch_index,
    call_hooks_before_update,
    call_training_step,
    callbacks,
    count_abandoned_step,
    dump_checkpoint,
    edits_gradients,
    end_fit,
    hold_weight_averaging,
    install,
    leave_batch,
    loader_iterator,
    loss_scale,
    mark_scaler,
    missing,
    refreshing_batch_norm,
    restore_for_evaluation,
    scaler,
    step_schedulers_counting,
    swa_counters,
    unsupported,
    wrap_batch_end_hooks,
)
