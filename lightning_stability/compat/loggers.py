"""Where each of Lightning's loggers keeps its run, what it calls it, and how it takes text."""

import html
import posixpath
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer

from lightning_stability.compat.logs import logger_step

_KEY = "stability/incidents"


class Progress:
    """All that the reporter knows of a Trainer: how far it is, and where it logs."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def step(self) -> int:
        return self._trainer.global_step

    @property
    def epoch(self) -> int:
        return self._trainer.current_epoch

    @property
    def logger_step(self) -> int:
        return logger_step(self._trainer)

    @property
    def loggers(self) -> Sequence[Any]:
        return self._trainer.loggers


def is_a(logger: object, name: str) -> bool:
    """By its class's name, which is the same in both namespaces."""
    return any(cls.__name__ == name for cls in type(logger).__mro__)


def run_directory(trainer: Trainer) -> str:
    """Call it on all ranks, as ``log_dir`` is a collective. Only the first one's loggers know their run.

    With several loggers, the first decides. A run that is resumed under its version, such as W&B's ``id``, keeps it.
    """
    log_dir = trainer.log_dir
    # For MLflow that is the root of its store, where it takes any folder for an experiment, and warns of a broken one.
    is_store = is_a(trainer.logger, "MLFlowLogger")
    directory = str(log_dir if log_dir and not is_store else trainer.default_root_dir)
    if trainer.is_global_zero and trainer.logger is not None:
        with suppress(Exception):  # a logger may have to ask its server
            if log_dir == trainer.logger.save_dir:  # the root of all its runs, unlike TensorBoard's `log_dir`
                directory = _below(directory, trainer)
    return directory


def _below(root: str, trainer: Trainer) -> str:
    """Return ``root/name/version``, as for checkpoints. If no logger has a version, each fit gets a new one."""
    logger = next((logger for logger in trainer.loggers if logger.version is not None), trainer.loggers[0])
    version = logger.version
    if version is None:
        version = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    version = version if isinstance(version, str) else f"version_{version}"
    if not version or version in re.split(r"[/\\]", root):  # it wants no folder, or has made its own
        return root
    return posixpath.join(root, (logger.name or "").strip("/"), version.strip("/"))


def run_name(logger: Any, directory: str) -> str:
    """As W&B or MLflow shows it; otherwise the end of the run's directory, as in ``lightning_logs/version_0``."""
    with suppress(Exception):  # a logger may have to ask its server
        if is_a(logger, "WandbLogger"):
            return str(logger.experiment.name or logger.version)
        if is_a(logger, "MLFlowLogger"):
            return str(logger.experiment.get_run(logger.run_id).info.run_name)
    return "/".join(posixpath.normpath(directory.replace("\\", "/")).split("/")[-2:])


def log_texts(logger: Any, texts: Sequence[tuple[int, str]]) -> None:
    """Show the last of these, each after its step. A logger that can only replace its text is given them all."""
    step, latest = texts[-1]
    if is_a(logger, "TensorBoardLogger"):  # which renders Markdown
        logger.experiment.add_text(_KEY, f"<pre>{html.escape(latest)}</pre>", step)
    elif is_a(logger, "WandbLogger"):
        logger.log_text(_KEY, columns=["step", "incident"], data=list(map(list, texts)), step=step)
    elif is_a(logger, "MLFlowLogger"):
        logger.experiment.log_text(logger.run_id, "\n\n".join(text for _, text in texts) + "\n", f"{_KEY}.txt")
