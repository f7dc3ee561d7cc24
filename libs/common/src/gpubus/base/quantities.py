"""Kubernetes quantities such as `500m`, `10k` and `24Gi`."""

import math
import re
from decimal import Context, Decimal
from fractions import Fraction
from functools import lru_cache

from gpubus.base.errors import UserError

MIB = 2**20

# No card has four million MiB, and no job fits in under four million bytes.
_SMALLEST_BYTE_COUNT = 4 * MIB

_SMALLEST, _LARGEST = Decimal("1e-40"), Decimal(2**63 - 1)
_ROUNDING = Context(prec=60)

_SUFFIXES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate("num", -3)},
    "": Fraction(1),
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{suffix}i": Fraction(1024) ** power for power, suffix in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(
    r"\+?(\d+(?:\.\d*)?|\.\d+)(?:[eE]([+-]?\d{1,10})|([numkMGTPE]|[KMGTPE]i)?)",
    re.ASCII,
)


@lru_cache(maxsize=4096)
def parse_quantity(text: str) -> Fraction:
    match = _QUANTITY.fullmatch(text.strip())
    if match is None:
        raise UserError(f"{text!r} is not a quantity of 0 or more, such as 2, 500m or 24Gi")
    number, exponent, suffix = match.groups()
    # The API server stores any size, such as 1e1000. Beyond these bounds they are all alike.
    value = Decimal(f"{number}e{exponent or 0}")
    bounded = _ROUNDING.plus(max(_SMALLEST, min(value, _LARGEST))) if value else 0
    return min(Fraction(bounded) * _SUFFIXES[suffix or ""], Fraction(_LARGEST))


@lru_cache(maxsize=4096)
def resource_amount(name: str, text: str) -> int:
    """CPU in millicores and anything else in its own unit, rounded up as Kubernetes does."""
    return math.ceil(parse_quantity(text) * (1000 if name == "cpu" else 1))


@lru_cache(maxsize=4096)
def device_memory_mib(text: str) -> int:
    """Device memory, written in MiB (`10000`, `10k`) or, from 4Mi up, in bytes (`4Gi`)."""
    amount = parse_quantity(text)
    if amount >= _SMALLEST_BYTE_COUNT:
        return math.ceil(amount / MIB)
    if amount.denominator != 1:
        raise UserError(f"{text!r} is neither a whole number of MiB nor a size from 4Mi up")
    return int(amount)
