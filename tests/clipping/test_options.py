"""Configuring AdaptiveGradientClipping: the user's own rules, YAML and bad arguments."""

import math
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_stability import AdaptiveGradientClipping
from lightning_stability.clipping import AGC, AutoClip, ClippingRule, PrecedentClip, ZClip
from tests.clipping.support import Norms, total_norm
from tests.helpers import (
    Net,
    batches,
    fit,
    read_incidents,
    spoiled,
)


class ShareOfLargest(ClippingRule):
    def __init__(self, share: float = 0.5):
        self.share = share
        self.seen = deque(maxlen=3)

    def threshold(self, norm):
        return self.share * max(self.seen, default=math.inf)

    def learn(self, norm):
        self.seen.append(norm)


def test_own_rule():
    rule, norms = ShareOfLargest(0.1), Norms()
    clipping = AdaptiveGradientClipping(method=rule)
    fit(Net(), batches(6), clipping, norms)
    assert norms.after[5] == pytest.approx(0.1 * max(norms.before[2:5]), rel=1e-5)
    assert clipping.state_dict()["guard"]["history"] == {0: {"seen": pytest.approx(norms.before[3:], rel=1e-5)}}
    assert not rule.seen


@pytest.mark.parametrize("number", [np.float64, np.float32, torch.tensor])
def test_own_rule_that_computes_with_numpy_or_torch(number):
    class Computed(ShareOfLargest):
        def threshold(self, norm):
            return number(super().threshold(norm))

    clipping = AdaptiveGradientClipping(method=Computed())
    fit(Net(), spoiled(batches(6), [4], 1e4, part=1), clipping).save_checkpoint("saved.ckpt")
    assert torch.load("saved.ckpt", weights_only=True)["callbacks"]["AdaptiveGradientClipping"]["guard"]["history"]
    assert [line["action"] for line in read_incidents()] == ["clip"]


class ByMagnitude(ClippingRule):
    def __init__(self):
        self.counts = Counter()
        self.recent = {"norms": deque(maxlen=2)}
        self.large = defaultdict(lambda: deque(maxlen=2))

    def threshold(self, norm):
        return min(self.recent["norms"], default=math.inf)

    def learn(self, norm):
        self.counts[len(self.counts)] += 1
        self.recent["norms"].append(norm)
        self.large[len(self.counts) // 5].append(np.float64(norm) > 1)


def test_own_rule_gets_its_containers_back_on_a_resume():
    whole, first, second = (AdaptiveGradientClipping(method=ByMagnitude()) for _ in range(3))
    fit(Net(), batches(3), whole, max_epochs=2)
    fit(Net(), batches(3), first).save_checkpoint("saved.ckpt")
    fit(Net(), batches(3), second, max_epochs=2, ckpt_path="saved.ckpt")
    assert second.state_dict()["guard"] == whole.state_dict()["guard"]


def test_own_rule_that_returns_nonsense():
    with pytest.raises(ValueError, match=r"ShareOfLargest.threshold\(\) returned -inf"):
        fit(Net(), batches(2), AdaptiveGradientClipping(method=ShareOfLargest(-1)))


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("zclip", "ZClip"),
        ("{class_path: lightning_stability.clipping.AGC, init_args: {exclude: [layer.bias]}}", "AGC"),
        ("{class_path: tests.clipping.test_options.ShareOfLargest, init_args: {share: 0.9}}", "ShareOfLargest"),
    ],
)
def test_from_yaml(method, name):
    Path("run.yaml").write_text(f"""
        trainer:
          max_steps: 3
          logger: false
          accelerator: cpu
          callbacks:
            - class_path: lightning_stability.AdaptiveGradientClipping
              init_args:
                max_norm: 1e-2
                method: {method}
    """)
    cli = LightningCLI(BoringModel, args=["fit", "--config", "run.yaml"], seed_everything_default=False)
    assert cli.trainer.callbacks[0].state_dict()["guard"]["method"] == name
    assert total_norm(cli.model.parameters()) == pytest.approx(0.01, rel=1e-4)


def rule_with_an_object():
    rule = ShareOfLargest()
    rule.lock = object()
    return AdaptiveGradientClipping(method=rule)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AdaptiveGradientClipping(method="best"), "`method` must be one of 'precedent', 'median'"),
        (lambda: AdaptiveGradientClipping(method=ZClip), "`method` must be"),
        (lambda: AdaptiveGradientClipping(max_norm=0), "`max_norm`"),
        (lambda: AdaptiveGradientClipping(max_norm=math.nan), "`max_norm`"),
        (lambda: AutoClip(percentile=101), "`percentile`"),
        (lambda: PrecedentClip(headroom=1), "`headroom`"),
        (lambda: AGC(exclude="head"), "`exclude`"),
        (rule_with_an_object, "ShareOfLargest.lock"),
    ],
)
def test_bad_argument_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
