"""Putting an origin into words, with the remedy for those that are well known.

No remedy here is a lower learning rate: one operation is no evidence against it.
"""

from lightning_stability.diagnosis.operands import DIVISIONS, LOGS, ROOTS
from lightning_stability.diagnosis.provenance import Origin

MASK_FIRST = "select both sides, as in pred[mask] - target[mask], or call nan_to_num() before any arithmetic."

_EXPONENTIALS = ("exp", "exp2", "expm1", "cosh", "sinh")
_NEAR_ZERO = {"zero": "0", "tiny": "a number near 0"}


def explain(origin: Origin) -> tuple[str, str | None]:
    """A phrase for the cause, the same each time that it strikes, and what to try."""
    what, remedy = (
        _negative(origin)
        or _at_a_pole(origin)
        or _known(origin)
        or (f"{origin.operation} made {origin.made}", _general_remedy(origin))
    )
    where = " in the backward pass" if origin.backward else ""
    if origin.place:
        where += f" {'of' if origin.backward else 'at'} {origin.place}"
    if origin.masked_at is not None:
        late = (
            f"Masking the result{_at(origin.masked_at)} does not keep it out of the gradients: mask first, by "
            "selecting or replacing the operands, as in torch.where(mask, x, 1.0)."
        )
        remedy = f"{remedy} {late}" if remedy else late
    return f"{what}{where}{f', in {origin.module}' if origin.module else ''}", remedy


def explain_late_mask(name: str, place: str) -> tuple[str, str]:
    """For an input whose non-finite values are expected, and are masked only once they have been computed with."""
    cause = f"the non-finite values of {name} are masked too late{_at(place)}"
    return cause, f"mask first, since 0 times NaN is NaN, in the backward pass too: {MASK_FIRST}"


def _at(place: str) -> str:
    return place and f" at {place}"


def _roughly(value: float) -> str:
    """To one digit, since it may be a sample's own."""
    return f"{float(f'{value:.1g}'):g}"


def _negative(origin: Origin) -> tuple[str, str] | None:
    name, (kind, lowest) = origin.operation, origin.operand
    if kind not in ("negative", "rounded") or name not in (*ROOTS, *LOGS, "pow"):
        return None
    what, part = ("a fractional power", "the base") if name == "pow" else (name, "its argument")
    if kind == "rounded":
        remedy = f"{part} is negative by so little ({_roughly(lowest)}) that it may be rounding. Use x.clamp_min(1e-8)."
        remedy += _widen(origin)
    else:
        remedy = (
            f"{part} is negative, as low as {_roughly(lowest)}. Find out why; if it is learned, keep it positive with "
            "exp or softplus, and if either sign is meant, use x.abs()."
        )
    return f"{what} of a negative number", remedy


def _at_a_pole(origin: Origin) -> tuple[str, str] | None:
    """The operations that an epsilon fixes."""
    name, of = origin.operation, _NEAR_ZERO.get(origin.operand.kind)
    if name in ("acos", "asin", "atanh"):
        what, remedy = f"{name} at or beyond ±1", "clamp its argument to (-1 + 1e-6, 1 - 1e-6)."
    elif name == "log1p" and origin.operand.kind != "large":
        what, remedy = "log1p at or below -1", "keep its argument above -1, as in x.clamp_min(-1 + 1e-6)."
    elif of is None:
        return None
    elif name in ROOTS:
        what = f"{name} of {of}"
        remedy = f"keep its argument above zero, as in (x + 1e-8).{name}() or x.clamp_min(1e-8).{name}()."
    elif name in LOGS:
        what = f"{name} of {of}"
        remedy = "use x.clamp_min(1e-8).log(), or log_softmax and logsigmoid in place of two steps."
    elif name == "pow":
        what, remedy = f"a fractional or negative power of {of}", "keep the base above zero, as in (x + 1e-8) ** p."
    elif origin.step in DIVISIONS:
        what = f"division by {'zero' if of == '0' else of}"
        remedy = "add a small epsilon to the divisor, or clamp it; it may be a count or a norm of 0."
        if name not in DIVISIONS:  # the divisor is torch's own
            remedy = f"{name} has no finite gradient there. Keep its arguments away from that point, which is often 0."
    else:
        return None
    return what, remedy + _widen(origin)


def _widen(origin: Origin) -> str:
    return " Do that after x.float(), since 16 bits may lose so small a number." if origin.in_16_bits else ""


def _known(origin: Origin) -> tuple[str, str] | None:
    name, operand = origin.operation, origin.operand.kind
    if name in _EXPONENTIALS:
        return f"{name} overflowed", "clamp its argument, or use logsumexp, softplus or softmax, which do not overflow."
    if "softmax" in name and operand == "masked":
        remedy = "leave one position of each row unmasked, or mask with torch.finfo(dtype).min in place of -inf."
        return "a softmax over a fully masked row", remedy
    if "ctc_loss" in name and operand != "masked":
        remedy = (
            "drop samples whose target, with a blank between repeats, outnumbers their frames; or zero_infinity=True."
        )
        return "an impossible CTC alignment (a target too long for its input)", remedy
    if operand == "single":
        remedy = (
            "it saw one element, and divides by n - 1. If that is an epoch's last batch, give the DataLoader "
            "drop_last=True; otherwise handle the case of fewer than two elements."
        )
        return f"{name} of one element", remedy
    if operand == "empty" or (name.startswith("nll_loss") and origin.made == "NaN" and operand != "masked"):
        return f"a mean over nothing ({name} made NaN)", "handle a batch in which no element or label is selected."
    return None


def _general_remedy(origin: Origin) -> str | None:
    if origin.operand.kind == "masked":
        return "an infinity that is meant as a mask took part in arithmetic. Mask after it, or with a finite number."
    if origin.operand.kind == "large":
        return (
            f"it was given values as large as {_roughly(origin.operand.extreme)}. Find where they grow; if they come "
            "from the data, normalise the inputs and targets."
        )
    return None
