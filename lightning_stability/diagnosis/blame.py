"""Telling apart faults that look alike: the data or the weights, a bug or a NaN, the loss scale or the batch."""

from collections.abc import Callable, Mapping

from lightning_stability.diagnosis.batch import nonfinite_input
from lightning_stability.diagnosis.exceptions import LastOperations, could_be_numerical, nonfinite_local
from lightning_stability.diagnosis.replay import HARMLESS_LOSS_SCALE
from lightning_stability.policies.divergence import much_worse
from lightning_stability.state.health import Scan
from lightning_stability.state.snapshots import Snapshot, Snapshots
from lightning_stability.step.coordinator import GuardedStep
from lightning_stability.step.measure import Reading
from lightning_stability.step.window import Window


class Blame:
    """Answers questions about the batch in hand, replaying it where nothing cheaper will do."""

    def __init__(self, step: GuardedStep, snapshots: Snapshots) -> None:
        self._step = step
        self._snapshots = snapshots
        self._inputs_may_be_nonfinite = False  # missing labels, additive masks
        self._working_loss_scale = 0.0

    def learn(self, window: Window, *, inspect_inputs: bool) -> None:
        """Note what is normal, from a window that was accepted."""
        for reading in window.readings:
            if reading.loss_scale is not None and reading.finite:
                self._working_loss_scale = reading.loss_scale
        if inspect_inputs and self.nonfinite_input() is not None:
            self._inputs_may_be_nonfinite = True

    def nonfinite_input(self) -> str | None:
        """Name a non-finite part of the batch, unless good batches have such parts too."""
        if self._step.batch is None or self._inputs_may_be_nonfinite:
            return None
        path = nonfinite_input(self._step.batch.data)
        return None if path is None else f"{path} held non-finite values"

    def loss_scale(self, reading: Reading) -> bool:
        """Whether non-finite gradients are only a GradScaler's overflow, which is routine and left to the scaler."""
        if reading.loss_scale is None or reading.loss_scale <= HARMLESS_LOSS_SCALE:
            return False
        if (
            reading.loss_scale > self._working_loss_scale
            or not self._step.trainer.lightning_module.automatic_optimization
        ):
            return True  # the scaler is feeling its way up, or the step is only half run and cannot be replayed
        outcome = self._step.replay()
        return outcome is None or outcome.error is not None or outcome.sound

    def nonfinite_values(self, error: Exception, damage: Callable[[], str | None]) -> str | None:
        """The evidence that non-finite values caused ``error``, if there is any."""
        if not could_be_numerical(error):
            return None
        if evidence := damage() or self.nonfinite_input():
            return evidence
        if not self._inputs_may_be_nonfinite and (name := nonfinite_local(error)):
            return f"{name} held non-finite values"
        watch = LastOperations()
        outcome = self._step.replay(watch)
        if outcome is not None and type(outcome.error) is type(error) and (name := watch.nonfinite_operand()):
            return f"{name} held non-finite values"
        return None

    def weights(self, scan: Scan, earlier: Snapshot, loss_scales: Mapping[int, float]) -> bool | None:
        """Whether the batch fares much better under the earlier weights than under these; ``None`` if unknown."""
        now = self._step.replay()
        if now is None:
            return None
        try:
            present = self._snapshots.set_aside(scan)
        except (OSError, RuntimeError, MemoryError):
            return None
        try:
            earlier.restore_model(scan)
            then = self._step.replay()
        finally:
            present.restore_model(scan)
        if then is None or not then.sound:
            return False
        return not now.sound or any(
            much_worse(a.loss, b.loss, loss_scales.get(a.optimizer, 0.0))
            for a, b in zip(now.readings, then.readings, strict=False)
            if a.loss is not None and b.loss is not None
        )
