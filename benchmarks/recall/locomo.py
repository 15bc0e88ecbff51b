"""Recall on LoCoMo's long conversations: how often the evidence is found, and the answers' F1.

    python -m benchmarks.recall.locomo FILE.json [--answers N --model NAME]

The file is a list of conversations. Each has `turns` {id, text} and `questions` {question, answer,
evidence}, where `evidence` lists ids of turns.
"""

import argparse
import json
import random
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from ringserve import LLM
from ringserve.frontend.recall.index import Passage, PassageIndex
from ringserve.frontend.recall.passages import Splitter
from ringserve.frontend.recall.search import search
from ringserve.frontend.recall.selection import View, select
from ringserve.models.checkpoint import resolve_model
from ringserve.text.tokenizer import Tokenizer

BUDGET = 1024
READ_TURNS = 8  # the last of a conversation; the others are `recall_only`
SYSTEM = "You answer questions about a conversation. Answer with a few words, not a sentence."

Conversation = dict[str, Any]


def evidence_found(tokenizer: Tokenizer, conversation: Conversation) -> list[float]:
    """For each question, the share of its evidence that is recalled, with nothing else in view."""
    splitter, index = Splitter(tokenizer, tokenizer.vocab_size), PassageIndex(1 << 20)
    for turn in conversation["turns"]:
        spans = splitter.split(tokenizer.encode(turn["text"]), is_complete=True)
        index.add(Passage(splitter.text(span).strip(), len(span), id=turn["id"]) for span in spans)
    shares = []
    for question in conversation["questions"]:
        hits = search(index, question["question"])
        given = select(hits, View(0, 0, set(), {}), BUDGET, tokenizer.encode).hits
        evidence = set(question["evidence"])
        shares.append(len(evidence & {hit.passage.id for hit in given}) / max(1, len(evidence)))
    return shares


def f1(answer: str, truth: str) -> float:
    """Over words, without case, punctuation or articles, as in SQuAD."""
    given, wanted = (
        Counter(word for word in re.findall(r"\w+", text.lower()) if word not in ("a", "an", "the"))
        for text in (answer, truth)
    )
    return 2 * (given & wanted).total() / max(1, given.total() + wanted.total())


def answer_scores(
    llm: LLM, conversation: Conversation, count: int, recall_tokens: int
) -> list[list[float]]:
    """For each question of a sample, its F1 without recall and with."""
    turns = [turn["text"] for turn in conversation["turns"]]
    with llm.stream(system=SYSTEM, window=2048, recall=1 << 20) as stream:
        stream.append("".join(turns[:-READ_TURNS]), recall_only=True)
        stream.append("".join(turns[-READ_TURNS:]))

        def score(question: dict[str, Any], budget: int) -> float:
            text = f"{question['question']} Answer in a few words."
            reply = stream.ask(text, temperature=0, max_tokens=16, recall_tokens=budget)
            return f1(reply.text, str(question["answer"]))

        sample = random.Random(0).sample(conversation["questions"], count)
        return [[score(question, 0), score(question, recall_tokens)] for question in sample]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--answers", type=int, default=0, help="questions of each conversation")
    parser.add_argument("--recall-tokens", type=int, default=BUDGET, help="for --answers")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    conversations = json.loads(args.file.read_bytes())
    if not args.answers:
        tokenizer = Tokenizer.load(resolve_model(args.model, weights=False))
        shares = [share for each in conversations for share in evidence_found(tokenizer, each)]
        some, whole = sum(map(bool, shares)) / len(shares), shares.count(1) / len(shares)
        print(
            f"Of {len(shares)} questions, {BUDGET:,} recalled tokens hold evidence for {some:.1%} "
            f"and all of it for {whole:.1%}; on average {statistics.fmean(shares):.1%} of it."
        )
        return
    scores: list[list[float]] = []
    with LLM(args.model, quantization="int8", kv_cache_dtype="int8", threads=args.threads) as llm:
        for each in conversations:
            scores += answer_scores(llm, each, args.answers, args.recall_tokens)
            without, with_recall = map(statistics.fmean, zip(*scores, strict=True))
            print(
                f"F1 of {len(scores)}: {without:.3f}, and {with_recall:.3f} with recall", flush=True
            )


if __name__ == "__main__":
    main()
