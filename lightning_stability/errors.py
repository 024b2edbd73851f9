"""The error that ends a hopeless run."""


class StabilityError(RuntimeError):
    """Training cannot usefully go on. The message says why, and what to try.

    Besides a spent budget, it is raised for a learning rate that is complex, non-finite or negative, for a model that
    is non-finite from the start, and for a run that never makes an update. After too many rollbacks, the checkpoint has
    the learning rate uncut.

    Attributes:
        checkpoint_path: The last good state, for ``trainer.fit(ckpt_path=...)``; ``None`` if none was saved.
    """

    def __init__(self, message: str, checkpoint_path: str | None = None) -> None:
        super().__init__(message)
        self.checkpoint_path = checkpoint_path
