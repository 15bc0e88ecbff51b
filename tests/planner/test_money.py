import pytest

from ringserve.errors import RequestError
from ringserve.planner.money import Amount, format_money, parse_amount


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("2.5 crore", (2.5e7, False, None)),
        ("₹2.5Cr", (2.5e7, False, "INR")),
        ("Rs. 2,50,00,000", (2.5e7, False, "INR")),
        ("18 lakhs per year", (18e5, True, None)),
        ("2.5 CRS", (2.5e7, False, None)),
        ("2.5 crore rupees", (2.5e7, False, "INR")),
        ("Rs 2,50,00,000/-", (2.5e7, False, "INR")),
        ("Rs. 2.5 Cr. INR", (2.5e7, False, "INR")),
        ("₹1,50,000/- per month", (18e5, True, "INR")),
        ("18 LPA", (18e5, True, None)),
        ("18 lakh p.a.", (18e5, True, None)),
        ("25 dollars an hour", (25 * 8760, True, "USD")),
        ("5000 THB", (5000, False, "THB")),
        ("18 lac", (18e5, False, None)),
        ("$300k", (3e5, False, "USD")),
        ("300,000 eur", (3e5, False, "EUR")),
        ("CHF 25.50/hour", (25.5 * 8760, True, "CHF")),
        ("₩4 million a month", (48e6, True, "₩")),
    ],
)
def test_amounts_as_people_write_them(text, amount):
    assert parse_amount(text) == Amount(*amount)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "-5",
        "nan",
        "250.000",
        "2,5 crore",
        "25 mil",
        "25 MIL",
        "$5 EUR",
        "5/fortnight",
        "9" * 19,
    ],
)
def test_a_doubtful_amount_is_refused(text):
    with pytest.raises(RequestError):
        parse_amount(text)


@pytest.mark.parametrize(
    ("value", "currency", "text"),
    [
        (99_000, "INR", "₹99,000"),
        (1_850_000, "INR", "₹18.5 lakh"),
        (9_999_999, "INR", "₹1 crore"),
        (1e9, "INR", "₹100 crore"),
        (-1234567e7, "INR", "-₹12,34,567 crore"),
        (2_500_000, "USD", "$2.5 million"),
        (25.5, "CHF", "CHF 25.50"),
    ],
)
def test_amounts_are_written_in_their_currencys_way(value, currency, text):
    assert format_money(value, currency) == text
