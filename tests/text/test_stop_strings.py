import random

from ringserve.request import SamplingParams
from ringserve.text.reply_text import ReplyText
from ringserve.text.stop_strings import StopScanner


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            return end, max(ending, key=len)
    return len(text), None


def test_no_letter_of_a_stop_string_is_sent_however_the_text_is_cut():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("ab🙏", k=rng.randint(1, longest)))

    for _ in range(3000):
        stops = [word(5) for _ in range(rng.randrange(4))]
        pieces = [word(4) for _ in range(6)]
        include = rng.random() < 0.5
        scanner = StopScanner(stops, include)
        sent = "".join(map(scanner.push, pieces)) + scanner.flush()
        end, stop = first_stop("".join(pieces), stops)
        assert scanner.matched == stop
        assert sent == "".join(pieces)[: end if include else end - len(stop or "")]


def test_only_a_possible_start_is_held():
    scanner = StopScanner(["\nUser:"])
    assert (scanner.push("Yes.\nUs"), scanner.holding) == ("Yes.", True)
    assert (scanner.push("ually"), scanner.holding) == ("\nUsually", False)


def test_a_special_token_matches_as_a_stop_string_and_others_stay_hidden(load):
    tokenizer = load("llama3")
    text = ReplyText(tokenizer, SamplingParams(stop=["b<|end_header_id|>"]), [])
    ids = tokenizer.encode("a<|start_header_id|>b<|end_header_id|>c", allow_markers=True)
    assert "".join(map(text.push, ids)) == "a"
    assert text.stop_string == "b<|end_header_id|>"
