import os
import random

import pytest

from ringserve.cli.lines import MAX_CHUNK, LineDecoder, LineReader
from ringserve.errors import RingserveError

TEXT = "09:15 INFY ₹1502.30\n\nनमस्ते 🙏\n" + "long " * 500 + "x" * 3000 + "\ncafé\n"


def decode(pieces, encoding=None):
    decoder = LineDecoder(encoding)
    return [line for piece in pieces for line in decoder.push(piece)] + decoder.push(b"", True)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "bom"),
    [(name, True) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
    + [(name, False) for name in ("utf-8", "utf-16-le", "utf-16-be")],
)
def test_every_spelling_gives_the_same_text_however_it_is_cut(encoding, bom, newline):
    data = ("\ufeff" * bom + TEXT.replace("\n", newline)).encode(encoding)
    lines = decode([data])
    assert "".join(lines) == TEXT
    assert max(map(len, lines)) <= MAX_CHUNK
    assert decode(data[at : at + 1] for at in range(len(data))) == lines


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", ""),
        (b"\xef\xbb\xbf", ""),
        (b"a", "a\n"),
        (bytes(4097) + b"after a truncation\n", "after a truncation\n"),
        (b"a\xff\x00b\n\xe2\x82", "a\ufffdb\n\ufffd\n"),
        (b"\x1b[1;31mERROR\x1b[0m\tdisk\x07\n", "ERROR\tdisk\n"),
        ("a\n\ufeffcafe\u0301\n".encode(), "a\ncafé\n"),
    ],
)
def test_what_is_not_text_is_dropped_or_replaced(data, text):
    assert "".join(decode([data])) == text


def test_any_bytes_give_text():
    rng = random.Random(0)
    for _ in range(300):
        data = rng.choice([b"", b"\xff\xfe", b"\xff\xfe\0\0"]) + rng.randbytes(rng.randrange(40))
        lines = decode([data])
        assert "".join(lines).encode()[-1:] in (b"", b"\n")
        assert decode([data[:3], data[3:]]) == lines


def test_a_truncated_log_is_read_wherever_a_read_ends_in_its_zeros():
    data = bytes(9) + b"after a truncation\n"
    for cut in range(len(data)):
        assert decode([data[:cut], data[cut:]]) == ["after a truncation\n"]


def test_an_encoding_can_be_named():
    assert decode(["café €5".encode("cp1252")], "cp1252") == ["café €5\n"]
    with pytest.raises(RingserveError, match="byte order"):
        decode(["café".encode("utf-16-le")], "utf-16")


def test_a_slow_line_comes_in_parts_and_stray_bytes_are_reported_once():
    source, sink = os.pipe()
    notices = []
    reader = LineReader(source, None, notices.append)
    os.write(sink, b"one\nhalf \xe2\x82")
    assert reader.get().text == "one\n"
    assert reader.get(timeout=0.01).text == "half "
    os.write(sink, b"\xb9\n\xff\n\xff\n")
    os.close(sink)
    rest = [(line.number, line.text) for line in iter(reader.get, None)]
    os.close(source)
    assert rest == [(2, "₹\n"), (3, "\ufffd\n"), (4, "\ufffd\n")]
    assert reader.ended
    assert len(notices) == 1
    assert "Line 3" in notices[0]
