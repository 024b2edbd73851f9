"""The speech example's data set of fixed size, with and without damage."""

from collections import Counter
from pathlib import Path

import pytest
import soundfile
import torch

from examples.speech.__main__ import main
from examples.speech.data import SpeechData


def ready(**options):
    data = SpeechData(**{"seed": 0, "batch_size": 10, "batches_per_epoch": 12, "eval_size": 20, **options})
    data.setup("fit")
    return data


def faults(loader):
    """What is wrong with which sample, as found by loading each."""
    found = {}
    for index in loader.sampler:
        try:
            pair = loader.dataset[index]
        except soundfile.LibsndfileError as error:
            assert str(error).startswith(f"Error opening '{index:05d}-")
            found[index] = error.error_string
        else:
            if pair["noisy"].isnan().any() or not (pair["noisy"].any() or pair["clean"].any()):
                found[index] = "NaN" if pair["noisy"].isnan().any() else "silent"
    return found


def names(loader):
    return [name for batch in loader for name in batch["clip"]]


def test_equal_parts_of_three_kinds_come_back_in_every_epoch():
    data = ready(damaged=0.1)
    loader = data.train_dataloader()
    kinds = Counter((found := faults(loader)).values())
    assert list(kinds.values()) == [4, 4, 4] and "silent" in kinds and "NaN" not in kinds
    assert faults(loader) == found != faults(ready(damaged=0.1, seed=1).train_dataloader())
    assert list(faults(data.val_dataloader()).values()) == ["NaN"] and not faults(data.test_dataloader())


def test_silent_clips_alone():
    data = ready(damaged=0.1, silent_only=True)
    assert Counter(faults(data.train_dataloader()).values()) == {"silent": 12} and not faults(data.val_dataloader())


def test_clean_set_has_the_same_samples_in_the_same_order():
    data = ready(damaged=0.0)
    clean, damaged = data.train_dataloader(), ready(damaged=0.1, silent_only=True).train_dataloader()
    first, second = names(clean), names(clean)
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == len(clean.dataset) == 120
    assert [names(damaged), names(damaged)] == [first, second]
    changed = {i for i in range(120) if not torch.equal(clean.dataset[i]["noisy"], damaged.dataset[i]["noisy"])}
    assert changed == faults(damaged).keys() and not faults(clean) and not faults(data.val_dataloader())


@pytest.mark.parametrize("options", [{"damaged": 10}, {"damaged": -0.1}, {"silent_only": True}])
def test_impossible_options(options):
    with pytest.raises(ValueError, match="damaged"):
        SpeechData(**options)


@pytest.mark.usefixtures("forget_the_seed")
@pytest.mark.filterwarnings("ignore:.*args parameter is intended to run from within Python.*")
def test_the_cli_dies_unguarded():
    config = Path(__file__).parents[2] / "examples/speech/config.yaml"
    with pytest.raises(soundfile.LibsndfileError, match="Error opening"):
        main(["fit", f"--config={config}", "--trainer.callbacks=[]", "--data.damaged=0.5"])
