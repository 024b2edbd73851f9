"""Having a module's counters, lists and banks hold the run that the update is made from, not the one that failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.forward import own_modules


class StepAttributes:
    """Saved ahead of a step that may be run again."""

    def __init__(self, module: nn.Module) -> None:
        self._saved = SavedAttributes(own_modules(module), large=False)

    def restore(self) -> None:
        self._saved.restore()

    @contextmanager
    def running_again(self) -> Iterator[None]:
        """Undo the step's writes. Those to places that are not written again come back: they may be a hook's."""
        earlier = list(self._saved.writes())
        self._saved.restore()
        try:
            yield
        finally:
            again = {write.place for write in self._saved.writes()}
            for write in earlier:
                if write.place not in again:
                    write.put(write.after)
