"""The list of bad samples, by which people clean their data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BadSample:
    """One sample that has failed.

    Attributes:
        split: ``"train"`` or ``"val"``, with the loader's number if there are several: ``"val/1"``.
        index: In the dataset, if that is known.
        name: A string that the sample holds, which is often a file name.
        certain: Nothing can have moved the batch's rows, so ``index`` is sure to be this sample's.
    """

    split: str
    index: int | str | None
    name: str | None
    cause: str
    certain: bool = True
