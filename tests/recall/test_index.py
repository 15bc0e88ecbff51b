"""The index and its search, without a model."""

import itertools
import random
import string
from array import array

import msgspec
import pytest

from benchmarks.ticks import ticks
from ringserve.frontend.recall import search as searching
from ringserve.frontend.recall.index import Passage, PassageIndex, recall_bytes
from ringserve.frontend.recall.search import search
from ringserve.frontend.recall.selection import HEADING, LATEST, View, select
from ringserve.frontend.recall.terms import _forms, index_terms

LINES = [
    "09:45:12 feed from NSE disconnected",
    "10:19:45 heartbeat",
    "2026-03-02T11:05:59Z restarted",
    "09:46,INFY,1502.30,200",
    "TCS closed at ₹3,41,207.55",
    "Truck MH-12-AB-1234 left the depot",
    "Truck MH-12-AB-1243 left the depot",
    "Truck KA05MN7788 is refuelling",
    "She was painting at the Café Müller",
    "गाड़ियों को पुणे के गोदाम में रखा गया",
    "दिल्ली में बारिश १४:३० बजे रुकी",
    "दाल की कीमत बढ़ी",
    "சென்னையில் கிடங்கின் கதவு திறந்தது",
    "மதுரை கடை மூடப்பட்டது",
    "東京の倉庫が閉鎖された",
]


def index_of(lines, max_tokens=100_000):
    index = PassageIndex(max_tokens)
    index.add(Passage(line.strip(), 10, id=number) for number, line in enumerate(lines))
    return index


def matches(index, question):
    return [
        hit.passage.text for hit in search(index, question) if hit.terms and not hit.is_look_alike
    ]


@pytest.mark.parametrize(
    ("question", "line"),
    [
        ("What happened at 09:45?", 0),
        ("and at 9:45", 0),
        ("disconnects", 0),
        ("11:05", 2),
        ("infy", 3),
        ("Who paid 1502.30?", 3),
        ("1,502.30", 3),
        ("341207.55", 4),
        ("Where is MH-12-AB-1234?", 5),
        ("mh12ab1243", 6),
        ("KA-05-MN-7788", 7),
        ("KA 05 MN 7788", 7),
        ("cafe muller", 8),
        ("ＰＡＩＮＴＳ", 8),
        ("गाड़ी कहाँ है?", 9),
        ("गाडी", 9),
        ("14:30", 10),
        ("दिल्ली", 10),  # which shares its consonants with दाल
        ("சென்னை கிடங்கு எங்கே?", 12),
        ("மதுரையில் என்ன?", 13),
        ("倉庫は?", 14),
    ],
)
def test_a_question_finds_its_line_and_no_other(question, line):
    assert matches(index_of(LINES), question) == [LINES[line]]


def test_a_question_is_never_search_syntax():
    index, rng = index_of([*LINES, "NEAR the door", "do NOT enter"]), random.Random(0)
    assert matches(index, "heartbeat NOT heartbeat") == ["do NOT enter", "10:19:45 heartbeat"]
    assert matches(index, "NEAR(") == ["NEAR the door"]
    assert matches(index, "heart*") == matches(index, "") == matches(index, "what is it") == []
    pieces = [
        *string.punctuation,
        "\0",
        " OR ",
        "terms:",
        "\u200d",
        "ि",
        "\ufffd",
        "²",
        "\U0010ffff",
    ]
    for _ in range(300):
        before, after = ("".join(rng.choices(pieces, k=6)) for _ in range(2))
        index.add([Passage(before + after, 1)])
        assert "10:19:45 heartbeat" in matches(index, f"{before} heartbeat {after}")


def test_the_newest_of_equals_comes_first_whatever_its_length_or_neighbours():
    lines = ["The price list was loaded.", "INFY 1502.30", *["TCS 3400.10"] * 9]
    lines += ["INFY 1499.00", "TCS 3400.15", "INFY 1507.85 on heavy volume, a new high"]
    found = [line for line in matches(index_of(lines), "INFY price?") if "INFY" in line]
    assert found[0] == lines[-1]
    assert sorted(found[1:]) == ["INFY 1499.00", "INFY 1502.30"]


def test_look_alikes_go_but_a_reworded_update_and_a_second_subject_stay():
    lines = [f"The access code of the {city} vault is 1{n}." for n, city in enumerate("XYZ")]
    index = index_of([*lines, "The code of the X vault is now 99."])
    assert matches(index, "access code of the X vault") == [lines[0], index[3].text]
    assert {lines[1], lines[2]} <= set(matches(index, "access code of the Y and Z vaults"))


@pytest.mark.parametrize(
    ("older", "latest", "written"),
    [
        ("The vault code is 11.", "The vault code is 22.", "... 11."),
        ("9:01 the vault code is 11 now", "9:02 the vault code is 22 now", "9:01 ... 11 now"),
        ("The vault is now open", "The vault is now shut", "... open"),
        ("9:01 the vault was opened", "9:02 the vault was opened", None),
        ("9:01  vault  11", "9:02  vault  22", None),
        ("The vault code is 11.", "The vault code is 22 from today.", None),
    ],
)
def test_an_older_value_loses_only_the_words_that_the_latest_line_repeats(older, latest, written):
    def encode(text):
        return array("i", map(ord, text))

    given = select(search(index_of([older, latest]), "vault"), View(0, 0, set(), {}), 999, encode)
    assert given.token_ids == encode(f"{HEADING}{written or older}\n{LATEST}{latest}\n\n")
    assert [hit.passage.text for hit in given.hits] == [older, latest]


def test_a_pair_of_numbers_has_the_terms_of_any_compound():
    rng = random.Random(0)
    for _ in range(300):
        numbers = (str(rng.randrange(10 ** rng.randrange(1, 30))) for _ in range(2))
        compound = rng.choice("-:./_").join(numbers)
        assert set(index_terms(compound)) == set(_forms(compound))


def test_an_answer_is_found_beside_the_line_that_names_its_subject():
    index = index_of([*["Fine."] * 9, "How is your puppy called?", "Biscuit!", *["Fine."] * 9])
    assert [hit.passage.text for hit in search(index, "my puppy")[:2]] == [
        index[9].text,
        "Biscuit!",
    ]


@pytest.mark.parametrize("budget", [40_000, 700])
def test_common_terms_narrow_a_search_and_give_the_latest_line(monkeypatch, budget):
    monkeypatch.setattr(searching, "MAX_POSTINGS", budget)
    lines = [line.strip() for line in itertools.islice(ticks(), 6000)]
    index = index_of(lines)
    for words in (["INFY"], ["TCS", "09:45"]):
        latest = [line for line in lines if all(word in line for word in words)][-1]
        assert matches(index, " at ".join(words))[0] == latest


def test_the_oldest_go_first_and_the_passages_are_the_whole_state():
    rng, lines = random.Random(1), itertools.islice(ticks(), 9000)
    index = PassageIndex(30_000)
    while batch := list(itertools.islice(lines, rng.randrange(1, 400))):
        index.add(Passage(line.strip(), 10, id=len(batch)) for line in batch)
    assert (len(index), index.num_tokens, index.num_expired) == (3000, 30_000, 6000)
    moved = PassageIndex(30_000)
    moved.add(msgspec.msgpack.decode(msgspec.msgpack.encode(list(index)), type=list[Passage]))
    for line in itertools.islice(ticks(), 0, 9000, 300):
        here, there = ([hit.passage for hit in search(each, line)] for each in (index, moved))
        assert here == there != []
    assert next(ticks()).strip() not in matches(index, next(ticks()))


def word(rng, length, letters=string.ascii_lowercase):
    return "".join(rng.choices(letters, k=length))


HOSTILE = {
    "short rare words": lambda rng: Passage(" ".join(word(rng, 5) for _ in range(40)), 40),
    "long rare words": lambda rng: Passage(" ".join(word(rng, 48) for _ in range(20)), 20),
    "identifiers": lambda rng: Passage(word(rng, 300, "abcdef0123456789"), 96),
    "tiny lines with long ids": lambda rng: Passage("a", 1, id=word(rng, 256, "🙏😀")),
    "han": lambda rng: Passage(word(rng, 96, [chr(0x4E00 + n) for n in range(3000)]), 96),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_memory_stays_within_the_charge_whatever_the_text(kind):
    """Of the fixed bytes, only the tables' root pages are counted here."""
    rng, index, peak = random.Random(0), PassageIndex(20_000), 0
    while index.num_expired <= 3 * len(index):
        index.add(HOSTILE[kind](rng) for _ in range(rng.choice([1, 1, 20])))
        peak = max(peak, index.bytes_in_use())
    assert 0 < peak <= recall_bytes(20_000) - recall_bytes(1) + (400 << 10)
