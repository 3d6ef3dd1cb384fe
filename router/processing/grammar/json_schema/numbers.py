"""Terminals for JSON numbers. Each has a bounded length, so that no model loses itself in one."""

import math
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction

import orjson

from hotstage.router.processing.grammar.json_schema.strings import NOTHING
from hotstage.router.processing.grammar.trie import any_of

WHOLE_DIGITS = 20  # Enough for 64 bits. A bound that has more raises it,
MOST_WHOLE_DIGITS = 40  # up to this.
FRACTION_DIGITS = 24
FRACTION = rf"(?:\.[0-9]{{1,{FRACTION_DIGITS}}})?"
SCIENTIFIC = rf"/-?[1-9]{FRACTION}[eE][+-]?[0-9]{{1,3}}/"
LARGEST = Decimal(repr(sys.float_info.max))
LARGEST_MULTIPLE = Decimal(10**15)  # llguidance takes its bounds as floats.
# llguidance walks through every remainder of a `multipleOf`. With more than this it fails in
# mid-answer, or takes minutes and gigabytes.
MAX_REMAINDERS = 10_000
MAX_STEP_DECIMALS = 8


def between(low: Decimal | None, high: Decimal | None, is_integer: bool) -> str:
    """The terminal for a range. An integer has no point or exponent, which many parsers refuse."""
    bounds = [bound for bound in (low, high) if bound is not None]
    digits = min(max([WHOLE_DIGITS, *(b.adjusted() + 2 for b in bounds)]), MOST_WHOLE_DIGITS)
    whole = f"-?(?:0|[1-9][0-9]{{0,{digits - 1}}})"
    plain = [f"/{whole}/" if is_integer else f"/{whole}{FRACTION}/"]
    if not (bounds or is_integer):
        plain = [f"/{whole}{FRACTION}(?:[eE][+-]?0?[0-9]{{1,2}})?/"]
    scientific = [SCIENTIFIC]
    # A maximum is a minimum for the number with its sign reversed.
    for limit, signs in ((low, ("", "-")), (None if high is None else -high, ("-", ""))):
        if limit is not None:
            plain.append(_at_least(limit, signs, is_scientific=False))
        scientific.append(
            _at_least(-LARGEST if limit is None else limit, signs, is_scientific=True)
        )
    forms = [plain] if is_integer else [plain, scientific]
    return " | ".join(" & ".join(form) for form in forms)


def exactly(values: Iterable[Decimal]) -> str:
    spellings = set()
    for value in values:
        spellings.add(format(value.normalize(), "f"))
        if value.as_tuple().exponent != 0:  # The schema wrote it with a point or an exponent.
            spellings |= {repr(float(value)), orjson.dumps(float(value)).decode()}
    return f"/{any_of(spellings, lambda character: f'[{character}]')}/"


def multiples(step: Fraction, low: Decimal | None, high: Decimal | None) -> Iterator[str]:
    """Rules for llguidance's own compiler, which alone can test for a remainder.

    It wants as many decimals as the step has, so there is a rule for each count of decimals.
    """
    low = -LARGEST_MULTIPLE if low is None else max(low, -LARGEST_MULTIPLE)
    high = LARGEST_MULTIPLE if high is None else min(high, LARGEST_MULTIPLE)
    coarser = {common_multiple([step, Fraction(1, 10**n)]) for n in range(FRACTION_DIGITS)}
    for one in sorted(coarser):
        # llguidance cannot write a regex for a bound with many digits, as an exclusive one has.
        first, last = math.ceil(Fraction(low) / one) * one, math.floor(Fraction(high) / one) * one
        if first <= last:
            schema = {
                "type": "integer" if one.denominator == 1 else "number",
                "multipleOf": float(one),
                "minimum": float(first),
                "maximum": float(last),
                "x-guidance": {"whitespace_flexible": False},
            }
            yield f"%json {orjson.dumps(schema).decode()}"


def remainders(step: Fraction) -> int:
    """The step's digits without its point, or more than the limit if it has too many decimals."""
    scaled = (step * 10**decimals for decimals in range(MAX_STEP_DECIMALS + 1))
    return next((int(one) for one in scaled if one.denominator == 1), MAX_REMAINDERS + 1)


def common_multiple(steps: list[Fraction]) -> Fraction:
    numerator = math.lcm(*(step.numerator for step in steps))
    return Fraction(numerator, math.gcd(*(step.denominator for step in steps)))


def _at_least(limit: Decimal, signs: tuple[str, str], is_scientific: bool) -> str:
    """A terminal that checks only a lower bound. The one that it is joined to checks the form."""
    positive, negative = signs
    greater, equal = _scientific(abs(limit)) if is_scientific else _plain(abs(limit))
    if limit > 0:
        return f"/{positive}(?:{greater}|{equal})/"
    return f"~/{negative}(?:{greater})/"


def _plain(size: Decimal) -> tuple[str, str]:
    """Regexes for the numbers without a sign that are greater than this, and equal to it."""
    whole, _, fraction = format(size, "f").partition(".")
    fraction = fraction.rstrip("0")
    if len(whole) > MOST_WHOLE_DIGITS:
        return NOTHING, NOTHING
    shown = fraction[:FRACTION_DIGITS]
    larger = [f"{start}[0-9]*" for start in _starts_above(shown)] + [f"{shown}0*[1-9][0-9]*"]
    greater = rf"(?:{_whole_above(whole)})(?:\.[0-9]+)?|{whole}\.(?:{'|'.join(larger)})"
    return greater, rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(?:\.0+)?"


def _scientific(size: Decimal) -> tuple[str, str]:
    """As `_plain`, for numbers with one digit before the point, and an exponent."""
    if size == 0:
        return "[1-9].*", NOTHING
    exponent = size.adjusted()
    if exponent >= 0:
        higher = rf"\+?0*(?:{_whole_above(str(exponent))})"
        same = rf"\+?0*{exponent}" if exponent else "[+-]?0+"
    else:
        higher = rf"\+?[0-9]+|-0*{any_of(map(str, range(-exponent)), str)}"
        same = f"-0*{-exponent}"
    greater, equal = _plain(size.scaleb(-exponent))
    return f"[0-9.]+[eE](?:{higher})|(?:{greater})[eE]{same}", f"{equal}[eE]{same}"


def _whole_above(digits: str) -> str:
    longer = f"[1-9][0-9]{{{len(digits)},}}"
    starts = zip(_starts_above(digits), _places_below_nine(digits), strict=True)
    as_long = [f"{start}[0-9]{{{len(digits) - place - 1}}}" for start, place in starts]
    return "|".join([longer, *as_long])


def _starts_above(digits: str) -> list[str]:
    """Regexes for the prefixes that equal these digits up to some place, and there are higher."""
    return [f"{digits[:n]}[{int(digits[n]) + 1}-9]" for n in _places_below_nine(digits)]


def _places_below_nine(digits: str) -> list[int]:
    return [place for place, digit in enumerate(digits) if digit != "9"]
