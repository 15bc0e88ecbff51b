"""The terms by which a text is found. Passages and questions are read in the same way.

SQLite's own tokenizers cut Indic words at their vowel signs, and `09:45` at its colon. So terms are
made here, and SQLite only stems them. No term holds a quote or any other search syntax.
"""

import re
import unicodedata

JOINERS = "-:."  # inside a compound, such as a time, a price or a number plate
MAX_TERM_CHARS = 48
STEM_CHARS = 4  # of a word in a script for which SQLite has no stemmer

_LETTER = "a-z\x80-\U0010ffff"  # `_fold` leaves only letters and marks outside ASCII
_ATOM = rf"(?:[{_LETTER}]++|[0-9]++)"
_WORD = re.compile(rf"{_ATOM}(?:[-:./_]?{_ATOM})*+")
_PARTS = re.compile(rf"([-:./_]?)({_ATOM})")
_NUMBER_PAIR = re.compile(r"([0-9]{1,20})[-:.]([0-9]{1,20})")
_GROUPED_NUMBER = re.compile(r"(?<![0-9.,:])[0-9]{1,3}(?:,[0-9]{2,3}){1,8}(?:\.[0-9]+)?")
_PADDED_HOUR = re.compile(r"0(?<![0-9:]0)(?=[0-9]:[0-9][0-9])")
# Thai, Lao, kana and Han put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
_ACCENTS = re.compile("[\u0300-\u036f\u093c]")  # Latin accents, and the nukta that Hindi may omit

_STOP_WORDS = """
    a about after again all also am an and any are as at be because been before being both but by
    can could d did do does doing for from had has have having he her hers him his how i if in into
    is it its just ll m me my of on or our please re s she should so some t tell than that the their
    them then there these they this those to us ve was we were what when where which while who whom
    whose why will with would you your current currently last latest now
    का की के को में से पर ने है हैं था थी थे और क्या कब कहाँ कहां कौन कितना कितनी कितने कैसे क्यों यह वह
    என்ன எது எந்த எங்கே எப்போது யார் எவ்வளவு எத்தனை ஏன் எப்படி ஒரு மற்றும் இந்த அந்த
"""


def index_terms(text: str) -> list[str]:
    """Each word, and the parts by which it can be found too."""
    terms = []
    for word in _words(text):
        if word.isascii() and (word.isalpha() or word.isdigit()):
            terms.append(word[:MAX_TERM_CHARS])
        elif pair := _NUMBER_PAIR.fullmatch(word):  # feeds are full of these, and `_forms` is slow
            terms += word, pair[1], pair[2]
        else:
            terms += _forms(word)
    return terms


def query_terms(text: str) -> list[list[str]]:
    """For each word that says something, its own term and then the terms of its parts."""
    terms = []
    for word in dict.fromkeys(_words(text)):
        if word not in _FOLDED_STOP_WORDS:
            is_quantity = ":" in word or "." in word  # its digits mean nothing one by one
            terms.append([form for form in _forms(word) if not (is_quantity and form.isdigit())])
    return terms


def _words(text: str) -> list[str]:
    if not text.isascii():
        text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
        text = text.translate({ord(char): _fold(char) for char in set(text) if char > "\x7f"})
    if "," in text:  # 1,502.30 may be one number or two fields, so it is read both ways
        text += "".join(" " + each.replace(",", "") for each in _GROUPED_NUMBER.findall(text))
    return _WORD.findall(_PADDED_HOUR.sub("", text.lower()))


def _fold(char: str) -> str:
    category = unicodedata.category(char)
    if category == "Nd":
        return str(unicodedata.digit(char))
    if category == "Cf":  # joiners change only how a word is drawn
        return ""
    return char if category[0] in "LM" else "-" if char in "\u2010\u2011" else " "


def _forms(word: str) -> list[str]:
    """`MH-12-AB` and `MH12AB` both give mh-12-ab, then mh, 12, mh-12, ab and 12-ab."""
    whole, parts, previous, previous_joiner = "", [], "", ""
    for joiner, atom in _PARTS.findall(word):
        parts.append(atom)
        if previous:
            joiner = joiner if joiner in (":", ".") else "-"
            whole += joiner
            if not joiner == previous_joiner == ":":  # 10:19:45 is not at 19:45
                parts.append(previous + joiner + atom)
        if not atom.isascii():
            parts += _pieces(atom)
        whole += atom
        previous, previous_joiner = atom, joiner
    return [term[:MAX_TERM_CHARS] for term in dict.fromkeys([whole, *parts])]


def _pieces(word: str) -> list[str]:
    """What a word shares with its inflected forms, or with other runs of unspaced text."""
    if _UNSPACED.search(word):
        return [word[at : at + 2] for at in range(len(word) - 1)]
    stem = word[:STEM_CHARS]
    while len(stem) > 1 and not stem[-1].isalpha():  # a final vowel sign changes with the ending
        stem = stem[:-1]
    return [stem]


_FOLDED_STOP_WORDS = frozenset(_words(_STOP_WORDS))
