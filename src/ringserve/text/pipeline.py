"""Adapts a tokenizer.json for serving, and works out the bytes of its tokens."""

import json
import re
from collections.abc import Iterator
from typing import Any

import tokenizers

from ringserve.errors import StartupError
from ringserve.text.files import TokenizerFiles
from ringserve.text.formats import ALL_TAGS
from ringserve.text.markers import BREAK

Spec = dict[str, Any]

_SPACE = "▁"  # SentencePiece's
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_TAG = re.compile(r"<\S+>|\[\S+\]")
_REPLY_TAGS = "".join([*ALL_TAGS, "<tool_response></tool_response>"])
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def serving_spec(files: TokenizerFiles) -> tuple[Spec, set[str]]:
    """The tokenizer with its control markers made escapable, and the spellings of those."""
    spec: Spec = files.spec | {"truncation": None, "padding": None}
    spec["added_tokens"] = _added_tokens(files)
    structure = _REPLY_TAGS + "".join(files.templates.values())
    markers = set()
    for token in spec["added_tokens"]:
        text = token["content"]
        # Other added tokens, such as runs of spaces or Gemma's HTML tags, are ordinary text.
        is_tag = _TAG.fullmatch(text) and (text.startswith("<|") or text in structure)
        if len(text) > 1 and (token["special"] or is_tag):
            markers.add(text)
            token["normalized"] = False  # found before the normaliser drops a BREAK
    spec["model"] = _unable_to_spell(spec["model"], markers)

    spec |= _changes_by_transformers(spec, files.config)
    drop_breaks = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
    normalizers = [drop_breaks, *_steps(spec.get("normalizer"))]
    return spec | {"normalizer": {"type": "Sequence", "normalizers": normalizers}}, markers


def build(spec: Spec) -> tokenizers.Tokenizer:
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(spec))
    if hasattr(pipeline.model, "_resize_cache"):
        pipeline.model._resize_cache(0)  # it would keep users' words in plain text
    return pipeline


def without_leading_space(pipeline: tokenizers.Tokenizer, spec: Spec) -> tokenizers.Tokenizer:
    """A pipeline over the same model that puts no space before a text."""
    normalizers = [step for step in _steps(spec["normalizer"]) if step["type"] != "Prepend"]
    splitters = [_adding_no_space(step) for step in _steps(spec.get("pre_tokenizer"))]
    if (normalizers, splitters) == (
        list(_steps(spec["normalizer"])),
        list(_steps(spec.get("pre_tokenizer"))),
    ):
        return pipeline
    other = build(
        spec
        | {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        }
    )
    other.model = pipeline.model  # one copy of the vocabulary
    return other


def token_bytes(pipeline: tokenizers.Tokenizer, spec: Spec) -> list[bytes]:
    """What each token adds to the middle of a text."""
    decoders = {step["type"] for step in _steps(spec.get("decoder"))}
    vocabulary = pipeline.get_vocab(with_added_tokens=True)
    table = [b""] * (max(vocabulary.values()) + 1)
    if "ByteLevel" in decoders:
        added = {token["content"] for token in spec["added_tokens"]}
        alphabet = _byte_alphabet()
        letters, to_latin_1 = set(alphabet), str.maketrans(alphabet)
        for text, token_id in vocabulary.items():
            if text in added or not letters.issuperset(text):
                table[token_id] = text.encode()
            else:
                table[token_id] = text.translate(to_latin_1).encode("latin-1")
    elif decoders & {"Metaspace", "Replace", "ByteFallback"}:
        for text, token_id in vocabulary.items():
            byte = _BYTE_TOKEN.fullmatch(text) if "ByteFallback" in decoders else None
            table[token_id] = bytes.fromhex(byte[1]) if byte else text.replace(_SPACE, " ").encode()
    else:
        raise StartupError(
            "The tokenizer is neither byte-level nor SentencePiece-style, so its tokens cannot be "
            "turned back into exact text. Name another with --tokenizer."
        )
    return table


def strips_leading_space(spec: Spec) -> bool:
    """Whether a space at the very start of a text is the tokenizer's own."""
    return any(
        (step["type"] == "Strip" and step["start"] > 0)
        or (step["type"] == "Metaspace" and step != _adding_no_space(step))
        for step in _steps(spec.get("decoder"))
    )


def _added_tokens(files: TokenizerFiles) -> list[Spec]:
    """Those of tokenizer.json, and those that only the configuration names."""
    tokens = {token["content"]: dict(token) for token in files.spec.get("added_tokens") or ()}
    defaults = dict.fromkeys(_TOKEN_FLAGS, False)
    for token_id, token in (files.config.get("added_tokens_decoder") or {}).items():
        tokens.setdefault(token["content"], defaults | token | {"id": int(token_id)})
    vocabulary = files.spec["model"]["vocab"]
    for text in files.named_tokens.values():
        if text not in tokens and text in vocabulary:
            tokens[text] = defaults | {"id": vocabulary[text], "content": text}
        if text in tokens:
            tokens[text]["special"] = True
    return sorted(tokens.values(), key=lambda token: token["id"])


def _changes_by_transformers(spec: Spec, config: Spec) -> Spec:
    """Where Transformers overrides tokenizer.json we do too, so that a prompt has the same ids."""
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    normalizers = [step["type"] for step in _steps(spec.get("normalizer"))]
    splitters = list(_steps(spec.get("pre_tokenizer")))
    if name == "LlamaTokenizer" and "Prepend" in normalizers:
        # The file's old spelling puts a space after every marker.
        scheme = "always" if config.get("legacy") else "first"
        metaspace = {
            "type": "Metaspace",
            "replacement": _SPACE,
            "prepend_scheme": "never" if config.get("add_prefix_space") is False else scheme,
            "split": False,
        }
        return {"normalizer": None, "pre_tokenizer": metaspace}
    if name == "GPT2Tokenizer" and [step["type"] for step in splitters] == ["Digits", "ByteLevel"]:
        # SmolLM2. Its digits stay single tokens; only runs of whitespace before them change.
        return {"pre_tokenizer": splitters[1]}
    return {}


def _unable_to_spell(model: Spec, markers: set[str]) -> Spec:
    """Some vocabularies could build a marker's token out of its letters."""
    if "merges" in model:
        merges = [
            pair
            for pair in model["merges"]
            if (pair.replace(" ", "") if isinstance(pair, str) else "".join(pair)) not in markers
        ]
        return model | {"merges": merges}
    if model.get("type") == "Unigram":
        pieces = [[text, -1e6 if text in markers else score] for text, score in model["vocab"]]
        return model | {"vocab": pieces}
    return model


def _steps(stage: Spec | None) -> Iterator[Spec]:
    if stage is None:
        return
    if stage["type"] != "Sequence":
        yield stage
        return
    for name in ("normalizers", "pretokenizers", "decoders"):
        for step in stage.get(name, ()):
            yield from _steps(step)


def _adding_no_space(step: Spec) -> Spec:
    if step["type"] == "ByteLevel":
        return step | {"add_prefix_space": False}
    if step["type"] == "Metaspace":
        current = {name: value for name, value in step.items() if name != "add_prefix_space"}
        return current | {"prepend_scheme": "never"}
    return step


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }
