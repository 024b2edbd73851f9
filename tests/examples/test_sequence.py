from pathlib import Path

import pytest
import torch

import examples.sequence
from examples.sequence.__main__ import main
from examples.sequence.data import EDGE, PAD, PronunciationDataModule
from examples.sequence.lexicon import read_lexicon, standin_lexicon
from examples.sequence.network import ConvS2S
from lightning_stability import StabilityError

pytestmark = pytest.mark.filterwarnings("ignore:.*sys.argv.*", "ignore:.*command line arguments.*")

CONFIG = Path(examples.sequence.__file__).with_name("config.yaml")
TEXT = ";;; a header\ncafé K AE0 F EY1 # french\n\nread R EH1 D\nread(2) R IY1 D\n"
LEXICON = {"café": [("K", "AE0", "F", "EY1")], "read": [("R", "EH1", "D"), ("R", "IY1", "D")]}


def fit(*args):
    return main(
        ["fit", f"--config={CONFIG}", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu", *args]
    )


@pytest.fixture
def dictionary(tmp_path):
    lines = [
        f"{word} {' '.join(variants[0])}\n{word}(2) {' '.join(variants[0])} Z\n"
        for word, variants in standin_lexicon(count=200, seed=0).items()
    ]
    (tmp_path / "words.dict").write_text("".join(lines))
    return tmp_path / "words.dict"


def test_learns_the_standin_data_and_tests_from_its_checkpoint(caplog):
    with caplog.at_level("INFO", logger="lightning.pytorch.utilities.rank_zero"):
        cli = fit("--trainer.max_steps=200", "--data.batch_size=32")
    assert "stand-in" in caplog.text
    assert not any(log.read_text() for log in Path("runs").rglob("incidents.jsonl"))
    checkpoint = cli.trainer.checkpoint_callback.best_model_path
    metrics = main(["test", f"--config={CONFIG}", f"--ckpt_path={checkpoint}"]).trainer.callback_metrics
    assert metrics["test_accuracy"] > 0.8
    assert metrics["test_per"] < 0.3


@pytest.mark.parametrize(("steps", "factor"), [(1, 2 / 8), (3, 1 / 2), (8, 1 / 3)])
def test_the_rate_follows_the_noam_schedule(dictionary, steps, factor):
    schedule = ["--model.lr=0.1", "--model.model_size=16", "--model.warmup=4"]
    cli = fit(f"--data.path={dictionary}", f"--trainer.max_steps={steps}", *schedule)
    assert cli.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 / 4 * factor)


def test_a_negative_model_size_kills_the_unguarded_run_obscurely(dictionary):
    with pytest.raises(RuntimeError, match=r"value cannot be converted to type \w+ without overflow"):
        fit(f"--data.path={dictionary}", "--model.model_size=-1", "--trainer.callbacks=[]")


def test_the_guard_names_the_complex_rate(dictionary):
    with pytest.raises(StabilityError, match=r"parameter group 0 of Adam is complex .* LambdaLR"):
        fit(f"--data.path={dictionary}", "--model.model_size=-1")


def test_the_decoder_sees_neither_the_future_nor_padding():
    torch.manual_seed(0)
    network = ConvS2S(9, 9, channels=8, layers=2)
    plain = network(torch.tensor([[2, 3, EDGE]]), torch.tensor([[4, 5, 6, EDGE]]))
    changed = network(torch.tensor([[2, 3, EDGE, PAD, PAD]]), torch.tensor([[4, 5, 7, 8]]))
    torch.testing.assert_close(plain[:, :3], changed[:, :3])
    assert not torch.allclose(plain[:, 3], changed[:, 3])


def test_variants_of_a_word_stay_in_one_split(dictionary):
    splits = PronunciationDataModule(dictionary).splits
    words = [{word for word, _ in entries} for entries in splits.values()]
    assert all(words) and sum(map(len, words)) == len(set.union(*words))
    assert sum(map(len, splits.values())) == 2 * len(set.union(*words))


def test_the_seed_decides_the_batches_but_not_the_split(dictionary):
    modules = [PronunciationDataModule(dictionary, seed=seed) for seed in (0, 0, 1)]
    first, again, other = (next(iter(module.train_dataloader()))[0] for module in modules)
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert modules[0].splits == modules[2].splits


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").replace(" ", "\t").encode(),
        TEXT.upper().replace("(2)", "(1) ").encode(),
        TEXT.replace("é", "e\u0301").encode(),
        (TEXT * 2).encode(),
    ],
    ids=["plain", "bom", "utf-16", "tabs-crlf", "upper-case", "decomposed", "repeated"],
)
def test_other_spellings_of_a_dictionary(content):
    Path("words.dict").write_bytes(content)
    assert read_lexicon(Path("words.dict")) == LEXICON


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no pronunciations"),
        (b"cat K AE1 T\n", "holds 1 words"),
        (b"cat K AE1 T\ndog\n", "line 2"),
        (b"cat,K AE1 T\n", "line 1"),
        (b"cat 0.9 K AE1 T\n", "line 1"),
        (TEXT.encode("latin1"), "line 2: not UTF-8"),
        (None, "is not a file"),
    ],
    ids=["empty", "too-small", "no-phonemes", "csv", "probabilities", "latin-1", "missing"],
)
def test_a_bad_dictionary_is_named(content, message):
    if content is not None:
        Path("words.dict").write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=rf"words\.dict.*{message}"):
        PronunciationDataModule("words.dict")
