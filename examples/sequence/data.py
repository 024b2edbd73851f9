"""A pronouncing dictionary as padded batches of letters and phonemes."""

import random
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.utils.data import DataLoader

from examples.sequence.lexicon import read_lexicon, standin_lexicon

PAD, EDGE = 0, 1  # EDGE ends every sequence, and is the decoder's first input
FIRST_SYMBOL = 2

Entry = tuple[str, tuple[str, ...]]
Batch = tuple[Tensor, Tensor]


class PronunciationDataModule(LightningDataModule):
    """Reads the dictionary at once, so that ``num_letters`` and ``num_phonemes`` are known before the model is built.

    Args:
        path: A file in the format of CMUdict. Without one, stand-in words are made up.
        batch_size: Pronunciations in a batch.
        held_out: Words in the validation set and in the test set; at most a tenth of the dictionary each.
        seed: Decides the order of the batches and the stand-in words, but not the split.
    """

    def __init__(
        self, path: str | Path | None = None, batch_size: int = 64, held_out: int = 2000, seed: int = 0
    ) -> None:
        super().__init__()
        if held_out < 1:
            raise ValueError(f"`held_out` must be at least 1, not {held_out}.")
        if path is None:
            rank_zero_info("No --data.path was given: using generated stand-in words.")
            lexicon = standin_lexicon(count=5000, seed=seed)
        else:
            lexicon = read_lexicon(Path(path).expanduser())
        if len(lexicon) < 10:
            raise ValueError(f"{path} holds {len(lexicon)} words; at least 10 are needed to hold some out.")
        self.batch_size, self.seed = batch_size, seed

        words = sorted(lexicon)
        self.letters = sorted(set("".join(words)))
        self.phonemes = sorted({phoneme for word in words for variant in lexicon[word] for phoneme in variant})
        self.num_letters, self.num_phonemes = len(self.letters), len(self.phonemes)

        random.Random(0).shuffle(words)  # by word, so that its variants stay together
        count = min(held_out, len(words) // 10)
        parts = {"test": words[:count], "val": words[count : 2 * count], "train": words[2 * count :]}
        self.splits: dict[str, list[Entry]] = {
            split: [(word, variant) for word in part for variant in lexicon[word]] for split, part in parts.items()
        }

    def train_dataloader(self) -> DataLoader[Entry]:
        return self._loader(self.splits["train"], shuffle=True)

    def val_dataloader(self) -> DataLoader[Entry]:
        return self._loader(self.splits["val"], shuffle=False)

    def test_dataloader(self) -> DataLoader[Entry]:
        return self._loader(self.splits["test"], shuffle=False)

    def _loader(self, entries: list[Entry], shuffle: bool) -> DataLoader[Entry]:
        return DataLoader(
            entries if shuffle else sorted(entries, key=lambda entry: len(entry[0])),  # type: ignore[arg-type]
            batch_size=self.batch_size,
            shuffle=shuffle,
            collate_fn=_Encoder(self.letters, self.phonemes),
            generator=torch.Generator().manual_seed(self.seed),
        )


class _Encoder:
    def __init__(self, letters: list[str], phonemes: list[str]) -> None:
        self._letters = {letter: index for index, letter in enumerate(letters, start=FIRST_SYMBOL)}
        self._phonemes = {phoneme: index for index, phoneme in enumerate(phonemes, start=FIRST_SYMBOL)}

    def __call__(self, entries: list[Entry]) -> Batch:
        letters = [[self._letters[letter] for letter in word] for word, _ in entries]
        phonemes = [[self._phonemes[phoneme] for phoneme in variant] for _, variant in entries]
        return _pad(letters), _pad(phonemes)


def _pad(rows: list[list[int]]) -> Tensor:
    longest = max(map(len, rows))
    return torch.tensor([[*row, EDGE, *[PAD] * (longest - len(row))] for row in rows])
