"""torchmetrics' own metrics give the score of whole batches, or else the batch is not split."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection, classification
from torchmetrics.functional.classification import binary_accuracy
from torchmetrics.image import StructuralSimilarityIndexMeasure
from torchmetrics.regression import CriticalSuccessIndex
from torchmetrics.retrieval import RetrievalMRR
from torchmetrics.utilities import compute

from tests.helpers import NAN, fit, guard
from tests.memory.micro_batches.support import Plain, assert_near, data
from tests.memory.support import monitor

pytestmark = pytest.mark.filterwarnings("ignore:No positive samples", "ignore:No negative samples")
reads_logits_in_one_place = pytest.mark.skipif(
    not hasattr(compute, "normalize_logits_if_needed"),
    reason="this release of torchmetrics has the test for logits written out in each metric",
)


def score(make, arguments, room):
    class Scoring(Plain):
        def prepare(self):
            self.metric = make()

        def keep(self, logits, labels, loss):
            if not self.training:
                self.metric.update(*arguments(logits, labels))

    fit(module := Scoring(room), data(1), *[monitor()[0]] * (room < 7), val=data(42))
    return module.metric.compute()


def by_class(logits, labels):
    return logits, labels


def binary(logits, labels):
    return logits[:, 0] + 0.3, (labels > 0).long()


def images(logits, labels):
    made = logits.repeat(1, 12).view(-1, 1, 6, 6) * (1 + 3 * labels.view(-1, 1, 1, 1))
    return made, made.flip(-1) / 2


def queries_by_position(logits, labels):
    return logits, functional.one_hot(labels, 3), torch.arange(len(labels))[:, None].expand(-1, 3)


@reads_logits_in_one_place
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (classification.BinaryAccuracy, binary),
        (classification.BinaryAUROC, binary),
        (partial(classification.MulticlassCalibrationError, 3), by_class),
    ],
)
def test_a_few_logits_between_0_and_1_are_not_taken_for_probabilities(make, arguments):
    assert_near(score(make, arguments, 2), score(make, arguments, 7))


@reads_logits_in_one_place
def test_one_line_may_score_logits_and_probabilities():
    class Logging(Plain):
        def keep(self, logits, labels, loss):
            logit, target = binary(logits, labels)
            for name, scores in {"logits": logit, "probabilities": logit.sigmoid()}.items():
                self.log(name, binary_accuracy(scores, target), on_step=False, on_epoch=True)

    split, whole = fit(Logging(2), data(42), monitor()[0]), fit(Logging(7), data(42))
    assert_near(split.callback_metrics, whole.callback_metrics)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (partial(StructuralSimilarityIndexMeasure, False, kernel_size=3, reduction="none"), images),
        (partial(CriticalSuccessIndex, 0.0, keep_sequence_dim=1), lambda logits, _: (logits, logits.flip(1))),
        (RetrievalMRR, queries_by_position),
        (classification.BinaryAccuracy, lambda logits, labels: (logits.mean().sigmoid()[None], labels[:1] > 0)),
    ],
    ids=["scores by the batch's range", "an entry for each batch", "queries by position", "a count of batches"],
)
def test_a_list_or_a_count_that_goes_by_batches_is_not_split(make, arguments):
    with pytest.raises(RuntimeError, match=f"{type(make()).__name__} could not be shown to add up"):
        score(make, arguments, 4)


def test_a_step_that_draws_random_numbers_still_counts_each_sample_once():
    make = partial(classification.MulticlassConfusionMatrix, 3)
    assert score(make, lambda logits, labels: (logits + torch.randn_like(logits), labels), 4).sum() == 42


def test_a_collection_counts_its_first_micro_batch_once():
    def make():
        return MetricCollection([classification.MulticlassAUROC(3), classification.MulticlassAveragePrecision(3)])

    def probabilities(logits, labels):
        return logits.softmax(1), labels

    assert_near(score(make, probabilities, 2), score(make, probabilities, 7))


def test_metrics_that_agree_on_the_first_micro_batch_do_not_share_a_state():
    def make():
        return MetricCollection({"low": classification.BinaryAccuracy(0.3), "high": classification.BinaryAccuracy(0.7)})

    def arguments(logits, labels):
        """Only the last row of the first batch lies between the thresholds."""
        return torch.where(torch.isclose(logits[:, 0], odd_one), 0.5, 0.9), labels > 0

    odd_one = fit(Plain(7), data(1)).model.net(data(42).dataset[6][0])[0].detach()

    assert_near(score(make, arguments, 2), score(make, arguments, 7))


def test_a_collection_counts_a_first_batch_that_is_salvaged_once():
    class Ranking(Plain):
        def prepare(self):
            self.all = MetricCollection(
                [classification.MulticlassAUROC(3), classification.MulticlassAveragePrecision(3)]
            )

        def keep(self, logits, labels, loss):
            if not self.training:
                self.all.update(logits.softmax(1), labels)

    (inputs, label), *good = data(14).dataset
    fit(guarded := Ranking(7), data(1), guard()[0], val=DataLoader([(inputs * NAN, label), *good], 7))
    fit(plain := Ranking(7), data(1), val=DataLoader(good, 7))
    assert_near(guarded.all.compute(), plain.all.compute())
