"""Amounts of money as people write them, rupees in lakh and crore among them."""

import re
from dataclasses import dataclass

from ringserve.errors import RequestError

DEFAULT_CURRENCY = "INR"
MAX_AMOUNT = 1e15
LAKH, CRORE = 1e5, 1e7

_SYMBOLS = {"INR": "₹", "USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥"}
_NAMES = {
    **dict.fromkeys(("RS", "RS.", "RUPEE", "RUPEES"), "INR"),
    **dict.fromkeys(("DOLLAR", "DOLLARS"), "USD"),
    **dict.fromkeys(("EURO", "EUROS"), "EUR"),
}
_CODES = {symbol: code for code, symbol in _SYMBOLS.items()} | _NAMES
_SCALES = {
    **dict.fromkeys(("k", "thousand"), 1e3),
    **dict.fromkeys(("l", "lac", "lacs", "lakh", "lakhs"), LAKH),
    **dict.fromkeys(("m", "mn", "million"), 1e6),
    **dict.fromkeys(("cr", "crs", "crore", "crores"), CRORE),
    **dict.fromkeys(("bn", "billion"), 1e9),
}
_PERIODS_A_YEAR = {
    **dict.fromkeys(("h", "hr", "hour"), 8760),
    **dict.fromkeys(("d", "day"), 365),
    **dict.fromkeys(("mo", "month"), 12),
    **dict.fromkeys(("y", "yr", "year", "annum"), 1),
}
# After a number, these are abbreviated scales, though in capitals they look like currency codes.
_SCALE_LOOKALIKES = {"tho", "ths", "lak", "lkh", "lks", "mil", "mio", "mln", "cro", "bil", "bln"}
_SHORTHANDS = {r"/[-=]": "", r"lpa$": "lakh/year", r"p\.?a\.?$": "/year"}
_CURRENCY = r"[^\w\s.,/+-]|rs\.?|rupees?|dollars?|euros?|[a-z]{3}"
_AMOUNT = re.compile(
    rf"(?P<before>{_CURRENCY})?\s*"
    # A last group of three tells 1,20,000 and 120,000 from the decimal comma of 1,20.
    r"(?P<digits>(?:\d{1,20}|\d{1,3}(?:,\d{2,3}){0,6},\d{3})(?:\.\d{1,8})?)\s*"
    rf"(?:(?P<scale>{'|'.join(_SCALES)})\b\.?)?\s*(?P<after>{_CURRENCY})?\s*"
    rf"(?:(?:/|per |an? )\s*(?P<period>{'|'.join(_PERIODS_A_YEAR)}))?"
)


@dataclass(frozen=True)
class Amount:
    value: float  # for a year, if it recurs
    recurs: bool
    currency: str | None


def parse_amount(text: str) -> Amount:
    """Read `₹2.5 crore`, `2,50,00,000`, `$300k`, `18 lakh/year` or `25 USD per hour`."""
    spelled_out = text.strip().lower()
    for shorthand, meaning in _SHORTHANDS.items():
        spelled_out = re.sub(shorthand, meaning, spelled_out)
    match = _AMOUNT.fullmatch(spelled_out)
    signs = [sign.upper() for sign in match.group("before", "after") if sign] if match else []
    # An unknown word is taken for a currency code only if it was written in capitals.
    is_unknown = any(sign not in (*_SYMBOLS, *_CODES) and sign not in text for sign in signs)
    currencies = set(map(parse_currency, signs))
    if match is None or is_unknown or len(currencies) > 1 or match["after"] in _SCALE_LOOKALIKES:
        raise RequestError(
            "This is not an amount. Write it like 2.5 crore, ₹18,00,000/year, $300k or "
            "25.50 EUR/hour, with a point before any decimals."
        )
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", match["digits"]) and not match["scale"]:
        raise RequestError(
            "A point before three digits may mark thousands or decimals. Leave it out, or write "
            "two or four decimals."
        )
    value = float(match["digits"].replace(",", "")) * _SCALES.get(match["scale"], 1)
    if value > MAX_AMOUNT:
        raise RequestError(f"An amount may be at most {MAX_AMOUNT:,.0f}.")
    return Amount(
        value * _PERIODS_A_YEAR.get(match["period"], 1),
        recurs=match["period"] is not None,
        currency=next(iter(currencies), None),
    )


def parse_currency(text: str) -> str:
    """A three-letter code, or the symbol itself where we know no code for it."""
    if not re.fullmatch(_CURRENCY, text.strip().lower()):
        raise RequestError("A currency is a symbol or a three-letter code, such as ₹ or USD.")
    name = text.strip().upper()
    return _CODES.get(name, name)


def format_money(value: float, currency: str) -> str:
    symbol = _SYMBOLS.get(currency) or (f"{currency} " if currency.isalpha() else currency)
    prefix, size = "-" * (value < 0) + symbol, abs(value)
    units = {"crore": CRORE, "lakh": LAKH} if currency == "INR" else {"million": 1e6}
    for name, unit in units.items():
        if size >= 0.99995 * unit:  # 99.999 lakh reads 1 crore, and not 100 lakh
            whole, decimals = f"{size / unit:.2f}".split(".")
            figure = f"{_grouped(whole, currency)}.{decimals}".rstrip("0").rstrip(".")
            return f"{prefix}{figure} {name}"
    return f"{prefix}{size:,.{2 if 0 < size < 100 else 0}f}"


def _grouped(digits: str, currency: str) -> str:
    if currency != "INR":
        return f"{int(digits):,}"
    return re.sub(r"(?<=\d)(?=(\d\d)*\d{3}$)", ",", digits)
