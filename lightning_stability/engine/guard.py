"""What a callback contributes to the guarded step."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_stability.tensors.norms import Reading

if TYPE_CHECKING:
    from lightning_stability.engine.step import Window


@dataclass(frozen=True)
class Fault:
    """Why a step must not be made.

    Attributes:
        kind: Becomes the incident's kind.
        what: A sentence for the incident's message.
        error: The exception, if it was one, and was raised on this rank.
        rank: Of several ranks, the one on which it began, if that is known.
    """

    kind: str
    what: str
    error: Exception | None = None
    rank: int | None = None

    @property
    def numerical(self) -> bool:
        """Whether it is about non-finite values, so that the weights or the precision may be behind it."""
        return self.kind.startswith(("nonfinite_", "numerical_"))


class Guard:
    """One participant in the guarded step, alive for one fit. The methods are listed in the order they are called.

    With several ranks, all but ``excuse`` and ``device_lost`` are called on every rank with the same numbers, and
    must decide alike.
    """

    order = 0
    """Guards are asked in this order, whatever the order of the callbacks."""

    vetoes = True
    """Whether it may find a fault. If no guard does, nothing is spent on being able to undo a batch."""

    restores_state = False
    """Whether it can roll broken state back."""

    def start(self, state: dict[str, Any] | None) -> None:
        """Training begins, with this guard's state from a checkpoint if it resumes."""

    def before_window(self) -> None:
        """A window of batches is about to run: one batch, or several that accumulate into one step."""

    def judge(self, reading: Reading) -> Fault | None:
        """Gradients are ready and nothing is updated yet. A fault vetoes the step."""
        return None

    def adjust(self, reading: Reading) -> None:
        """No guard found a fault, and the update comes next: the time to change the gradients."""

    def excuse(self, error: Exception) -> Fault | None:
        """The batch raised. A fault makes the run survive it."""
        return None

    def examine(self, window: "Window") -> Fault | None:
        """The window is over with no fault so far. The last chance to find one, as in an overflow that was let pass."""
        return None

    def accepted(self, window: "Window") -> None:
        """The window is over and its updates are made: the time to learn from it."""

    def repair(self, window: "Window", fault: Fault) -> bool:
        """The window had a fault and is taken back. Return True if the state was behind it, and is now dealt with."""
        return False

    def rejected(self, window: "Window", fault: Fault) -> bool:
        """No guard had anything to repair. Return True if this one has answered and reported the fault."""
        return False

    def skipped(self, fault: Fault) -> None:
        """Some guard has answered the fault, and nothing was rolled back."""

    def settle(self) -> None:
        """Someone is about to rely on the state: validation, a checkpoint, the end of an epoch."""

    def state_dict(self) -> dict[str, Any]:
        """Plain values for the checkpoint."""
        return {}

    def rewind(self, state: dict[str, Any]) -> None:
        """The run was rolled back to where ``state_dict`` returned this. Take back what describes the model."""

    def figures(self) -> dict[str, float]:
        """Its latest numbers for the run's trace, by name."""
        return {}

    def host_bytes(self) -> int:
        """How much host memory it holds on purpose."""
        return 0

    def device_lost(self, *, save: bool) -> tuple[dict[str, Any], str] | None:
        """The device answers no more. To ``save``, return a checkpoint made without it and words for that, if any."""
        return None

    def finish(self) -> None:
        """Training has come to its end without an error."""

    def close(self) -> None:
        """Release what is held, however training ended."""
