"""What each task trains on, and what its user cares about. Every score is 1 at best."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, poisson_nll_loss
from torchmetrics.functional.classification import binary_average_precision, binary_f1_score

from benchmarks.awkward.data import UNLABELLED
from benchmarks.small_tasks.learners import Batch, Learner, Recipe


@dataclass(frozen=True)
class Objective:
    """Functions of the outputs and the targets. The loss also gets the step, and ``measure`` names the score."""

    loss: Callable[[Tensor, Tensor, int], Tensor]
    measure: str
    score: Callable[[Tensor, Tensor], Tensor]


class Pursuer(Learner):
    def __init__(self, net: nn.Module, recipe: Recipe, lr: float, objective: Objective) -> None:
        super().__init__(net, recipe, lr)
        self.objective = objective

    def training_step(self, batch: Batch) -> Tensor:
        return self.objective.loss(self.net(batch[0]).squeeze(1), batch[1], self.global_step)

    def gain(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.objective.score(self.net(inputs).squeeze(1), targets)


def _accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


def _explained(outputs: Tensor, targets: Tensor) -> Tensor:
    return 1 - mse_loss(outputs, targets) / targets.var()


def _recalls(logits: Tensor, labels: Tensor) -> Tensor:
    return ((logits[labels == 1] > 0).float().mean() + (logits[labels == 0] <= 0).float().mean()) / 2


def detection(positive_weight: float = 1.0, *, recall: bool = False) -> Objective:
    """The score is of the ranking, or else the mean ``recall`` of both classes, which a lost weight would lower."""

    def loss(logits: Tensor, labels: Tensor, step: int) -> Tensor:
        return binary_cross_entropy_with_logits(logits, labels, pos_weight=torch.tensor(positive_weight))

    if recall:
        return Objective(loss, "mean recall", _recalls)
    return Objective(loss, "average precision", lambda logits, labels: binary_average_precision(logits, labels.long()))


def with_rare_question(classes: int, weight: float) -> Objective:
    """The outputs from ``classes`` on answer a second question, whose loss is a mean over the few labelled rows."""

    def loss(logits: Tensor, labels: Tensor, step: int) -> Tensor:
        rare = cross_entropy(logits[:, classes:], labels[:, 1], ignore_index=UNLABELLED, reduction="sum")
        labelled = (labels[:, 1] != UNLABELLED).sum().clamp(min=1)
        return cross_entropy(logits[:, :classes], labels[:, 0]) + weight * rare / labelled

    return Objective(loss, "rare task's accuracy", lambda logits, labels: _accuracy(logits[:, classes:], labels[:, 1]))


def _policy_gradient(logits: Tensor, labels: Tensor, step: int) -> Tensor:
    """REINFORCE with a bonus for entropy. Only the right action is rewarded, and only one time in ten."""
    policy = Categorical(logits=logits)
    actions = policy.sample()
    rewards = (actions == labels) * (torch.rand(len(labels)) < 0.1)
    loss: Tensor = -(rewards * policy.log_prob(actions) + 1e-3 * policy.entropy()).mean()
    return loss


def _one_lever(logits: Tensor, labels: Tensor, step: int) -> Tensor:
    """Likewise, but the first action always pays. The bonus gives a policy that is still uniform no gradient."""
    policy = Categorical(logits=logits)
    actions = policy.sample()
    loss: Tensor = -((actions == 0) * policy.log_prob(actions) + 0.01 * policy.entropy()).mean()
    return loss


def _action_values(values: Tensor, labels: Tensor, step: int) -> Tensor:
    """Regression on the rewards of random actions. The right one pays 10, one time in five."""
    actions = torch.randint_like(labels, values.shape[1])
    rewards = 10.0 * (actions == labels) * (torch.rand(len(labels)) < 0.2)
    return mse_loss(values.gather(1, actions[:, None])[:, 0], rewards)


def _second_term(logits: Tensor, labels: Tensor, step: int) -> Tensor:
    """First only whether the digit is odd. From step 300 on also the digit, with 30 times the weight."""
    return cross_entropy(logits[:, 10:], labels % 2) + 30 * (step >= 300) * cross_entropy(logits[:, :10], labels)


def _growing_weight(logits: Tensor, labels: Tensor, step: int) -> Tensor:
    """The weight of the loss grows a thousandfold over 400 steps."""
    weight: float = 1000 ** min(step / 400 - 1, 0)
    return weight * cross_entropy(logits, labels)


CLASSES = Objective(lambda logits, labels, _: cross_entropy(logits, labels), "accuracy", _accuracy)
SQUARES = Objective(lambda outputs, targets, _: mse_loss(outputs, targets), "R²", _explained)
POISSON = Objective(
    lambda outputs, targets, _: poisson_nll_loss(outputs, targets),
    "R² of log(1 + count)",
    lambda outputs, rates: _explained(nn.functional.softplus(outputs), rates.log1p()),
)
MASKS = Objective(detection(5).loss, "Dice", lambda logits, masks: binary_f1_score(logits > 0, masks))
POLICY = Objective(_policy_gradient, "share of right actions", _accuracy)
LEVER = Objective(_one_lever, "chance of the right action", lambda logits, _: logits.softmax(1)[:, 0].mean())
VALUES = Objective(_action_values, "share of right actions", _accuracy)
SECOND_TERM = Objective(_second_term, "accuracy", lambda logits, labels: _accuracy(logits[:, :10], labels))
GROWING_WEIGHT = Objective(_growing_weight, "accuracy", _accuracy)
