"""Sends each incident to the file, the console, the loggers and the user's handlers."""

import posixpath
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from lightning_stability.compat.loggers import Progress, log_texts
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.incidents import folders
from lightning_stability.incidents.bad_samples import BadSample
from lightning_stability.incidents.causes import Causes, advice_on_lr, summarise
from lightning_stability.incidents.incident import Detail, Incident
from lightning_stability.incidents.sample_file import SampleFile
from lightning_stability.incidents.sinks import Console, IncidentFile, say
from lightning_stability.incidents.summary import Summary, Tally
from lightning_stability.util.quoting import quote

_MOST_CAUSES = 100
_SAMPLES_SHOWN = 3  # in the summary
_MOST_TEXTS = 200  # the latest incidents, for a logger that shows them in one table or file


class Identity(NamedTuple):
    """A fit's log directory, its run's name, a ``token`` of its own and any ``sweep``, as the first rank has them."""

    directory: str
    name: str
    token: str
    sweep: str | None


class Reporter:
    """Reports for all guards of one Trainer. No failure in here ends a run.

    With several ranks only the first publishes, so the log directory need not be shared. Another does so only for what
    cannot wait: its own lost device, or a failure that the first does not record in time.

    Attributes:
        directory: The run's folder. Until ``take_folder`` has been called, another run may take it.
        watching: The fit is only watched.
        ignored: The kinds of alert that are not wanted. Whoever would give one looks here first.
    """

    def __init__(
        self,
        progress: Progress,
        ranks: Ranks,
        identity: Identity,
        folder: str,
        handlers: Iterable[Callable[[Incident], object]],
        *,
        watching: bool = False,
    ) -> None:
        self._ranks = ranks
        ranks.subscribers["incident"] = self._receive
        self._progress = progress
        self.identity, self._log_name = identity, identity.name
        self.directory = folder
        self.tally = Tally(directory=self.directory, watch_only=watching)
        self._texts: deque[tuple[int, str]] = deque(maxlen=_MOST_TEXTS)
        self.watching, self.ignored = watching, set[str]()
        self._foregone: set[tuple[str, str]] = set()
        self.handlers = list(handlers)
        self.counts: dict[str, int] = {}  # by action
        self.totals: dict[str, str] = {}  # lines for the summary, on what is counted and not reported
        self._causes = Causes(_MOST_CAUSES)
        self._file = IncidentFile(self.directory)
        self._console = Console(self._file.path)
        self._sample_file = SampleFile(folders.first_of(folder), self.surviving)
        self._mentioned: set[str] = set()
        self.unlogged: dict[str, float] = {}
        self._unlogged_step = 0
        self.pinned_step: int | None = None  # the incidents of a batch are dated by the step that it began with
        self._move_to(folder)

    def take_folder(self, earlier: Summary | None, *, for_good: bool) -> None:
        """On all ranks together, as training begins. The arguments are those of ``folders.choose``."""
        choose = partial(folders.choose, self.identity.directory, earlier, self.directory, for_good=for_good)
        self._move_to(self._ranks.gather(choose() if self._ranks.rank == 0 else "")[0])

    def _move_to(self, folder: str) -> None:
        self.directory = self.tally.directory = folder
        self._file = IncidentFile(folder)
        self._console.path = self._file.path
        self.identity = self.identity._replace(name=self._log_name + folder.removeprefix(folders.first_of(folder)))

    @property
    def step(self) -> int:
        return self._progress.step if self.pinned_step is None else self.pinned_step

    def report(
        self,
        kind: str,
        action: str,
        message: str,
        details: Mapping[str, Detail],
        *,
        step: int | None = None,
        alone: bool = False,
    ) -> Incident:
        """Report what all ranks have decided together. The first one publishes it, unless this one is ``alone``."""
        step = self.step if step is None else step
        incident = Incident(
            step=step,
            epoch=self._progress.epoch,
            kind=kind,
            action=action,
            message=f"step {step}: {message}",
            time=time.time(),
            details=details,
            run=self.identity.name,
        )
        if self.tally.ruined:  # all that follows is owed to that
            return incident
        self.tally.note(incident)
        self.counts[action] = self.counts.get(action, 0) + 1
        if self._ranks.rank == 0 or alone:
            self._publish(incident)
        return incident

    def would(self, kind: str, action: str, deed: str, details: Mapping[str, Detail], *, alone: bool = False) -> None:
        """In a fit that is only watched, an alert in place of an act. The ``deed`` follows "would have".

        A trouble that calls for a rollback or a stop lasts, so it is told once.
        """
        if (kind, action) not in self._foregone:
            if action in ("rollback", "stop"):
                self._foregone.add((kind, action))
            self.report(kind, "alert", f"would have {deed}", {**details, "would": action}, alone=alone)

    def count(self, action: str) -> None:
        """One more of an action that is too frequent to be an incident each time."""
        self.counts[action] = self.counts.get(action, 0) + 1
        self.log_metrics({f"{action}s": self.counts[action]})

    def report_own(self, kind: str, action: str, message: str, details: Mapping[str, Detail]) -> None:
        """Report what only this rank knows. With several ranks, it reaches the one log at the next step."""
        self._ranks.post("incident", (kind, action, message, details, self.step))

    def list_samples(self, samples: Iterable[BadSample]) -> None:
        """Add a failure of each to the list. All ranks are told the same ones, and the first keeps the list."""
        if self._ranks.rank == 0:
            with self.surviving("list a bad sample"):
                self._sample_file.add(samples)

    def write_samples(self) -> None:
        """Bring the list on disk up to date. A run that resumes may never meet the same samples again."""
        self._sample_file.flush()

    def _receive(self, rank: int, letter: tuple[str, str, str, Mapping[str, Detail], int]) -> None:
        kind, action, message, details, step = letter
        if self._ranks.several:
            message, details = f"on rank {rank}, {message}", {**details, "rank": rank}
        self.report(kind, action, message, details, step=step)

    def _publish(self, incident: Incident) -> None:
        shown = False
        with self.surviving("print to the console"):
            self._causes.add(incident)
            shown = self._console.write(incident)
        with self.surviving(f"write {self._file.path}"):
            self._file.write(incident)
        self.log_metrics({f"{incident.action}s": self.counts[incident.action]})
        if shown:  # a logger's text may cost an upload
            self._texts.append((self._progress.logger_step, incident.message))
            for logger in self._progress.loggers:
                with self.surviving(f"give an incident to {type(logger).__name__}"):
                    log_texts(logger, self._texts)
        for handler in self.handlers:
            with self.surviving("run the on_incident handler"):
                handler(incident)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Log under ``stability/``, straight to the loggers, so that the module's logged values stay as they are."""
        if self._ranks.rank == 0 and self._progress.loggers:
            self.flush_metrics()
            self.unlogged.update({f"stability/{name}": float(value) for name, value in metrics.items()})

    def flush_metrics(self, *, final: bool = False) -> None:
        """A step's metrics go out in one call to each logger, once that step is over."""
        step = self._progress.logger_step
        if self.unlogged and (final or step != self._unlogged_step):
            metrics, self.unlogged = self.unlogged, {}
            for logger in self._progress.loggers:
                with self.surviving(f"log to {type(logger).__name__}"):
                    logger.log_metrics(dict(metrics), step=self._unlogged_step)
        self._unlogged_step = step

    def sum_up(self) -> None:
        """The fit is over, one way or another. Only the first rank has published anything to sum up."""
        self.flush_metrics(final=True)
        self.write_samples()
        with self.surviving("print the summary"):
            samples = self._sample_file.samples.summary(self._sample_file.path, _SAMPLES_SHOWN)
            if (causes := self._causes.ranked()) or samples:
                lr = advice_on_lr(self.tally.suggested_lrs)
                lines = [*([f"Learning rate to configure next time: {lr}"] if lr else []), *self.totals.values()]
                shared = folders.later_than(folders.first_of(self.directory))
                where = self.directory if shared else posixpath.dirname(self.directory)
                say(summarise(causes, where, [*lines, *samples]))

    @contextmanager
    def surviving(self, task: str) -> Iterator[None]:
        """Let training go on if the task fails, and say so once."""
        try:
            yield
        except Exception as error:
            self.mention(task, f"Could not {task}: {quote(error)}.")

    def mention(self, topic: str, text: str) -> None:
        """Tell the console, once for each topic, of something that we cannot do, and that changes no training."""
        if topic not in self._mentioned:
            self._mentioned.add(topic)
            say(f"[stability] {text} Training goes on; this is said only once.")
