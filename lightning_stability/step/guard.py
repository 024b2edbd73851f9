"""What a callback contributes to the guarded step."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_stability.step.measure import Reading

if TYPE_CHECKING:
    from lightning_stability.step.window import Window


@dataclass(frozen=True)
class Fault:
    """Why a step must not be made.

    Attributes:
        kind: Becomes the incident's kind.
        what: A sentence for the incident's message.
        error: The exception, if it was one.
    """

    kind: str
    what: str
    error: Exception | None = None


class Guard:
    """One participant in the guarded step, alive for one fit. The methods are listed in the order they are called."""

    def start(self, state: dict[str, Any] | None) -> None:
        """Training begins, with this guard's state from a checkpoint if it resumes."""

    def before_window(self) -> None:
        """A window of batches is about to run: one batch, or several that accumulate into one step."""

    def judge(self, reading: Reading) -> Fault | None:
        """Gradients are ready and nothing is updated yet. A fault vetoes the step."""
        return None

    def excuse(self, error: Exception) -> Fault | None:
        """The batch raised. A fault makes the run survive it."""
        return None

    def accepted(self, window: "Window") -> None:
        """The window is over and its updates are made: the time to learn from it."""

    def rejected(self, window: "Window", fault: Fault) -> bool:
        """The window had a fault and is taken back. Return True if this guard has dealt with it, and reported it."""
        return False

    def settle(self) -> None:
        """Someone is about to rely on the state: validation, a checkpoint, the end of an epoch."""

    def state_dict(self) -> dict[str, Any]:
        """Plain values for the checkpoint."""
        return {}

    def finish(self) -> None:
        """Training has come to its end without an error."""

    def close(self) -> None:
        """Release what is held, however training ended."""
