"""Putting an origin into words, with the remedy for those that are well known."""

from lightning_stability.diagnosis.provenance import Origin

_ROOTS = ("sqrt", "rsqrt")
_LOGS = ("log", "log2", "log10", "log1p", "xlogy")
_DIVISIONS = ("div", "reciprocal")
_EXPONENTIALS = ("exp", "exp2", "expm1", "cosh", "sinh")


def explain(origin: Origin) -> tuple[str, str | None]:
    """A phrase for the cause, the same each time that it strikes, and what to try."""
    what, remedy = _known(origin) or (f"{origin.operation} made {origin.made}", _general_remedy(origin))
    where = " in the backward pass" if origin.backward else ""
    if origin.place:
        where += f" {'of' if origin.backward else 'at'} {origin.place}"
    return f"{what}{where}{f', in {origin.module}' if origin.module else ''}", remedy


def _known(origin: Origin) -> tuple[str, str] | None:
    name, operand = origin.operation, origin.operand
    of = {"zero": "0", "negative": "a negative number"}.get(operand)
    if name in _ROOTS and of:
        return f"{name} of {of}", "keep its argument above zero, as in (x + 1e-8).sqrt() or x.clamp_min(1e-8).sqrt()."
    if name in _LOGS and of:
        return f"{name} of {of}", "use x.clamp_min(1e-8).log(), or log_softmax and logsigmoid in place of two steps."
    if name == "pow" and of:
        return f"a fractional or negative power of {of}", "keep the base above zero, as in (x + 1e-8) ** p."
    if origin.step in _DIVISIONS and operand == "zero":
        return "division by zero", "add a small epsilon to the divisor, or clamp it; it may be a count or a norm of 0."
    if name in _EXPONENTIALS:
        return f"{name} overflowed", "clamp its argument, or use logsumexp, softplus or softmax, which do not overflow."
    if "softmax" in name and operand == "masked":
        remedy = "leave one position of each row unmasked, or mask with torch.finfo(dtype).min in place of -inf."
        return "a softmax over a fully masked row", remedy
    if "ctc_loss" in name:
        remedy = (
            "drop samples whose target, with a blank between repeats, outnumbers their frames; or zero_infinity=True."
        )
        return "an impossible CTC alignment (a target too long for its input)", remedy
    if name in ("acos", "asin", "atanh"):
        return f"{name} at or beyond ±1", "clamp its argument to (-1 + 1e-6, 1 - 1e-6)."
    if operand == "empty" or (name.startswith("nll_loss") and origin.made == "NaN" and operand != "masked"):
        return f"a mean over nothing ({name} made NaN)", "handle a batch in which no element or label is selected."
    return None


def _general_remedy(origin: Origin) -> str | None:
    if origin.operand == "masked":
        return "an infinity that is meant as a mask took part in arithmetic. Select with torch.where, or mask later."
    if origin.operand == "large" or (origin.made != "NaN" and not origin.backward and origin.operand == ""):
        return "its operands are too large. Normalise the inputs and targets, or lower the learning rate."
    return None
