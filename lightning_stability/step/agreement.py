"""Measuring a step on several ranks: one all-reduce gives each of them the same reading."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.step.measure import Reading, device_norms, host_norms
from lightning_stability.step.ranks import Ranks
from lightning_stability.step.sharding import Sharding, summed


def measure_together(
    ranks: Ranks,
    sharding: Sharding,
    index: int,
    optimizer: Optimizer | None,
    loss: Tensor | None,
    buffers: Sequence[Tensor],
    scale: Tensor | None,
    *,
    raised: bool,
) -> tuple[Reading, bool]:
    """As ``measure``; and whether any rank's forward pass ``raised``. Anything posted is delivered too."""
    everyone = [p for group in (optimizer.param_groups if optimizer is not None else []) for p in group["params"]]
    own = [(place, p, summed(p.grad)) for place, p in enumerate(everyone) if p.grad is not None]
    gradients, count = [gradient for _, _, gradient in own], len(everyone)

    # For each parameter: this rank's share of its squared norm, then whether it has a gradient here. Then a loss for
    # each rank, so that a bad one says where it came from; then the buffers' norms, the loss scale, and three counts.
    layout = [0.0] * (2 * count + ranks.size + 2) + [float(loss is not None), float(raised), float(len(ranks.outbox))]
    for place, parameter, gradient in own:
        layout[place], layout[count + place] = sharding.share(parameter, gradient), 1.0
    shares = layout[:count]
    vector = torch.tensor(layout, dtype=torch.float64, device=ranks.device)
    norms = [norm.to(ranks.device) for norm in device_norms([*gradients, *buffers])]
    with torch.autocast(ranks.device.type, enabled=False):
        if own:
            vector[[place for place, _, _ in own]] *= torch.stack(norms[: len(own)]).double().square()
        if buffers:
            vector[-5] = torch.stack(norms[len(own) :]).sum()
    if loss is not None:
        vector[2 * count + ranks.rank] = loss
    if scale is not None and ranks.rank == 0:
        vector[-4] = scale
    values = ranks.sum(vector)

    squares, losses = values[:count], values[2 * count : -5]
    buffer_sum, loss_scale, with_loss, raising, letters = values[-5:]
    if math.inf in squares:  # perhaps only in single precision
        for (place, _, _), norm in zip(own, host_norms(gradients), strict=True):
            shares[place] *= norm * norm
        squares = ranks.sum(shares)
    if letters:
        ranks.deliver()
    present = [place for place in range(count) if values[count + place]]
    true_norms = [math.sqrt(squares[place]) / (loss_scale or 1.0) for place in present]
    reading = Reading(
        optimizer=index,
        loss=sum(losses) / with_loss if with_loss else None,
        parameters=[everyone[place] for place in present],
        norms=true_norms,
        norm=math.hypot(*true_norms),
        loss_scale=loss_scale or None,
        buffers_finite=math.isfinite(buffer_sum),
        rank=next((rank for rank, value in enumerate(losses) if not math.isfinite(value)), None),
    )
    return reading, bool(raising)
