"""Where what torchmetrics makes of a sample depends on the other samples of its batch."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import FrameType, ModuleType

from torch import Tensor
from torchmetrics import MetricCollection

from lightning_stability.compat.patching import replaced
from lightning_stability.util.origin import package_of

_NORMALIZE = "normalize_logits_if_needed"
_OURS = __name__.partition(".")[0]


@contextmanager
def without_new_compute_groups(collections: Iterable[MetricCollection]) -> Iterator[None]:
    """A collection's metrics share one state for good if they agree after its first update, as on few rows they may."""
    with ExitStack() as stack:
        for collection in collections:
            stack.enter_context(replaced(collection, "_enable_compute_groups", False))
        yield


class Logits:
    """torchmetrics takes scores for probabilities if all lie between 0 and 1, as the logits of a few rows may.

    Once one part of a batch has shown that a call is given logits, this has all parts read so.
    """

    def __init__(self) -> None:
        self._as_logits, self._as_probabilities = set[object](), set[object]()

    @property
    def misread(self) -> bool:
        """Whether a part has shown it too late for an earlier one."""
        return not self._as_logits.isdisjoint(self._as_probabilities)

    def start_again(self) -> None:
        """What the parts have recorded is undone. What they have shown stays known."""
        self._as_probabilities.clear()

    @contextmanager
    def read_alike(self) -> Iterator[None]:
        """Around the step of one part."""
        visits = Counter[object]()

        def normalize(original: Callable[..., Tensor], scores: Tensor, normalization: str | None) -> Tensor:
            visits[place := _place_of(sys._getframe(1))] += 1
            call = place, visits[place]
            if normalization and (call in self._as_logits or ((scores < 0) | (scores > 1)).any()):
                self._as_logits.add(call)
                return scores.sigmoid() if normalization == "sigmoid" else scores.softmax(1)
            self._as_probabilities.add(call)
            return original(scores, normalization)

        with ExitStack() as stack:
            for module in _normalizing_modules():
                stack.enter_context(replaced(module, _NORMALIZE, partial(normalize, getattr(module, _NORMALIZE))))
            yield


@cache
def _normalizing_modules() -> list[ModuleType]:
    """There are none in older releases, where only a measurement can show that parts are misread."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("torchmetrics.functional.")]
    return [module for module in modules if _NORMALIZE in vars(module)]


def _place_of(frame: FrameType | None) -> tuple[object, ...]:
    """The metric that is being updated, if any, and the instructions of the step that have led there."""
    metric, path = None, []
    while frame is not None and (package := package_of(frame)) != _OURS:
        if package != "torchmetrics":
            path.append((frame.f_code, frame.f_lasti))
        elif metric is None and frame.f_code.co_name == "update":
            metric = id(frame.f_locals.get("self"))
        frame = frame.f_back
    return metric, *path
