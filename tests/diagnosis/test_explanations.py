"""Each remedy fits its cause, and none is given that would not help."""

import inspect
import math

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import distributions, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_stability import NaNRollback, Stabilizer
from tests.diagnosis.support import only_incident, with_term
from tests.helpers import NAN, actions, adamw, batches, fit, guard, spoiled


class Linear(LightningModule):
    def __init__(self, loss, lr=0.01):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.loss, self.lr = nn.Linear(8, 1), loss, lr

    def training_step(self, batch):
        return self.loss(self.layer(batch[0]).squeeze(1), batch[1])

    def configure_optimizers(self):
        return adamw(self.lr)(self.parameters())


def remedy_of(incident):
    return incident.message.partition("\n  try:   ")[2]


def incidents_of(module, data, **options):
    """A good batch comes last, or the run would end in an error for having learned nothing."""
    callback, incidents = guard(replay=options.pop("replay", True), salvage=options.pop("salvage", "auto"))
    fit(module, [*data, *batches(options.get("accumulate_grad_batches", 1))], callback, **options)
    return incidents


LATE_MASKS = {
    "where": lambda p, y: torch.where(y.isfinite(), (p - y) ** 2, 0).mean(),
    "index": lambda p, y: functional.mse_loss(p, y, reduction="none")[y.isfinite()].mean(),
    "nanmean": lambda p, y: (p - y).square().nanmean(),
    "in place": lambda p, y: (p - y).square().masked_fill_(y.isnan(), 0).mean(),
    "product": lambda p, y: ((p - y).square() * y.isfinite()).mean(),
}


@pytest.mark.parametrize(
    ("name", "missing", "accumulate"),
    [*((name, NAN, 1) for name in LATE_MASKS), ("where", math.inf, 1), ("index", NAN, 2)],
)
def test_missing_targets_that_are_masked_too_late(name, missing, accumulate):
    data = spoiled(batches(12 * accumulate), range(0, 12 * accumulate, accumulate), missing, part=1)
    incidents = incidents_of(Linear(LATE_MASKS[name]), data, salvage=False, accumulate_grad_batches=accumulate)
    assert actions(incidents) == ["skip"] * 12
    place = f"test_explanations.py:{inspect.getsourcelines(LATE_MASKS[name])[1]}"
    # A NaN loss from a NaN input is replayed only when it has kept coming.
    for incident in incidents[9 if name == "product" else accumulate - 1 :]:
        assert incident.details["cause"] == f"the non-finite values of batch[1] are masked too late at {place}"
        assert "for row 3 of the batch" in incident.message
        assert remedy_of(incident).startswith("mask first") and "drop" not in remedy_of(incident)


def test_late_mask_is_suggested_without_a_replay():
    [incident] = incidents_of(Linear(LATE_MASKS["where"]), spoiled(batches(1), [0], part=1), replay=False)
    assert remedy_of(incident).startswith("if they mark missing values, mask first")


@pytest.mark.parametrize(
    ("loss", "value"),
    [(lambda p, y: (p.tanh() - y).square().mean(), math.inf), (lambda p, y: p[:1].sum() + p.square().mean(), NAN)],
    ids=["squashed", "also used unmasked"],
)
def test_bad_input_is_not_taken_for_a_late_mask(loss, value):
    incidents = incidents_of(Linear(loss), spoiled(batches(10), range(10), value))
    assert {incident.details["cause"] for incident in incidents} == {"batch[0] held non-finite values"}
    assert all(remedy_of(incident).startswith("fix or drop") for incident in incidents)


def test_focal_loss_as_p_reaches_one():
    def focal(logits, y):
        entropy = functional.binary_cross_entropy_with_logits(logits, (y > 0).float(), reduction="none")
        return ((1 - (-entropy).exp()) ** 0.5 * entropy).mean()

    incidents = []
    fit(Linear(focal, lr=0.05), batches(200, size=512), Stabilizer(on_incident=incidents.append))
    assert len(incidents) > 3
    for incident in incidents:
        assert "power of 0 in the backward pass" in incident.message and "learning rate" not in incident.message
        assert remedy_of(incident).startswith("keep the base above zero")


NEGATIVE = "its argument is negative, as low as -0.5."
# As in test_causes.py, `gate` is 0 in the row that triggers the fault and 1 in the others.
REMEDIES = [
    (lambda p, gate: p * (gate - 0.5).pow(-0.5), "a fractional power of a negative", "the base is negative, as low as"),
    (lambda p, gate: p * (gate - 0.5) ** torch.tensor(0.5), "a fractional power of a negative", "the base is"),
    (lambda p, gate: p * (gate - 0.5).sqrt(), "sqrt of a negative", NEGATIVE),
    (lambda p, gate: p * (gate - 0.5).rsqrt(), "rsqrt of a negative", NEGATIVE),
    (lambda p, gate: p * (gate - 0.5).log(), "log of a negative", NEGATIVE),
    (lambda p, gate: p * (gate * 99 - 50).log(), "log of a negative", "its argument is negative, as low as -50."),
    (lambda p, gate: p * (gate - 1e-7).sqrt(), "sqrt of a negative", "its argument is negative by so little"),
    (lambda p, gate: p * (gate - 1).log1p(), "log1p at or below -1", "keep its argument above -1"),
    (lambda p, gate: p / (gate + 1e-44), "division by a number near 0", "add a small epsilon to the divisor"),
    (lambda p, gate: p / int(gate.min()), "division by zero", "add a small epsilon to the divisor"),
    (lambda p, gate: (p + 1e30 * (1 - gate)).square(), "pow made inf", "it was given values as large as 1e+30"),
    (lambda p, gate: p * gate.lgamma(), "lgamma made inf", None),
    (lambda p, gate: (p.sigmoid() * gate).log() * gate, "log of 0", "use x.clamp_min(1e-8).log()"),
]  # fmt: skip


@pytest.mark.parametrize(("term", "cause", "remedy"), REMEDIES)
def test_remedy_follows_the_operands(term, cause, remedy):
    incident = only_incident(with_term(term), spoiled(batches(3), [1], 0.0, part=1))
    given = remedy_of(incident)
    assert incident.details["cause"].startswith(cause) and "learning rate" not in incident.message
    assert (given.startswith(remedy) if remedy else not given) and "mask" not in given
    assert "as low as" not in given or not ("1e-8" in given or "epsilon" in given)


def test_result_that_is_masked_too_late():
    module = with_term(lambda p, gate: (p.sigmoid() + gate - 1).sqrt().where(gate > 0, 0))
    incident = only_incident(module, spoiled(batches(3), [1], 0.0, part=1))
    assert incident.details["cause"].startswith("sqrt of a negative") and "mask first" in remedy_of(incident)


def test_epsilon_is_not_left_to_vanish_in_16_bits():
    module = with_term(lambda p, gate: (p * gate).half().square().sqrt())
    assert "after x.float()" in remedy_of(only_incident(module, spoiled(batches(3), [1], 0.0, part=1)))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    ("name", "spread"),
    [("std", torch.std), ("var", lambda p: p[:, None].var(0)), ("std_mean", lambda p: torch.std_mean(p)[0])],
)
def test_spread_of_a_last_batch_of_one_row(name, spread):
    data = DataLoader(TensorDataset(*batches(1, size=9)[0]), 4)
    incident = only_incident(Linear(lambda p, y: (p - y).square().mean() + spread(p).sum()), data)
    assert incident.details["cause"].startswith(f"{name} of one element at test_explanations.py:")
    assert "it saw one element" in remedy_of(incident) and "drop_last=True" in remedy_of(incident)


class Drifting(Linear):
    """The loss pulls `head.sigma` down from 0.05 by 0.02 a step."""

    def __init__(self, build):
        super().__init__(None, lr=0.02)
        self.head, self.build = nn.ParameterDict({"sigma": torch.full((1,), 0.05)}), build

    def training_step(self, batch):
        prediction = self.layer(batch[0]).squeeze(1)
        self.build(prediction, self.head["sigma"])
        return (prediction - batch[1]).square().mean() + self.head["sigma"].sum()


def notes_of(build, callback=NaNRollback):
    incidents = []
    with pytest.raises(ValueError, match="but found invalid values") as raised:
        fit(Drifting(build), batches(8), callback(on_incident=incidents.append))
    assert not incidents
    return "\n".join(raised.value.__notes__)


@pytest.mark.parametrize("callback", [NaNRollback, Stabilizer])
def test_learned_standard_deviation_below_zero(callback):
    assert notes_of(distributions.Normal, callback).endswith(
        "`scale` of Normal is learned, and has left its range. It comes from the parameter head.sigma. "
        "Learn an unbounded x, and use x.exp() or softplus(x)."
    )


CONSTRAINTS = {
    "itself": (lambda p, s: distributions.Exponential(s), "x.exp() or softplus(x)"),
    "detached": (lambda p, s: distributions.Normal(p, s.detach()), "x.exp() or softplus(x)"),
    "computed": (lambda p, s: distributions.Beta(1.0, 2 * s.repeat(3) + 1e-6), "x.exp() or softplus(x)"),
    "sample": (lambda p, s: distributions.Gamma(1.0, 1.0).log_prob(s), "x.exp() or softplus(x)"),
    "at the bound": (lambda p, s: distributions.Normal(p, s.relu()), "Add a floor"),
    "interval": (lambda p, s: distributions.Bernoulli(s), "x.sigmoid()"),
    "simplex": (lambda p, s: distributions.Categorical(torch.cat([s, 1 - s])), "x.softmax(-1)"),
    "matrix": (lambda p, s: distributions.MultivariateNormal(p[:1], s.diag()), "transform_to"),
}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_any_constraint_that_a_learned_value_breaks(name):
    build, remedy = CONSTRAINTS[name]
    notes = notes_of(build)
    assert "It comes from the parameter head.sigma. " in notes and remedy in notes


def test_scale_that_a_layer_gives_and_one_that_is_not_learned():
    assert "the parameters layer.bias, layer.weight. " in notes_of(lambda p, s: distributions.Normal(s, p))
    assert "learned" not in notes_of(lambda p, s: distributions.Normal(p, -1.0))
