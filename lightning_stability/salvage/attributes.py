"""Having a module's counters, lists and banks hold the run that the update is made from, not the one that failed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.forward import own_modules


class StepAttributes:
    """Saved ahead of a step that may be run again."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._saved = module, SavedAttributes(own_modules(module), large=False)

    def restore(self) -> None:
        self._saved.restore()

    @contextmanager
    def running_again(self, ran_nothing: Callable[[], bool], *, accumulated: bool) -> Iterator[None]:
        """Undo the step's writes. Those to places that are not written again come back: they may be a hook's.

        Hooks have run between ``accumulated`` batches and do not run again. They may have used up what the step wrote
        to the LightningModule, so its attributes end as they are now.
        """
        earlier, as_now = list(self._saved.writes()), SavedAttributes([self._module] * accumulated, large=False)
        self._saved.restore()
        try:
            yield
        finally:
            if accumulated or not ran_nothing():
                again = {write.place for write in self._saved.writes()}
                for write in earlier:
                    if write.place not in again:
                        write.put(write.after)
            as_now.restore()
