"""The turn loop of a voice agent whose caller interrupts.

    python examples/voice_agent.py --url ws://localhost:8000

Speech is slower than generation, so when the caller cuts in, the model has said more than was
heard. The loop cancels what is still running and rewinds to the last word heard. The call is
scripted, and printing stands in for speech.
"""

import argparse
import re
import time

from ringserve.client import Generation, Stream, connect

SYSTEM = "You answer the telephone for a travel agency. Speak in plain sentences."
MAX_TOKENS = 96  # within the stream's max_rewind, so that any reply can be taken back whole

# What the caller says, and after how many words of the reply they interrupt.
CALL = (
    ("Tell me all about visiting Paris in spring.", 14),
    ("Sorry, I meant Rome. What should I see there?", 5),
    ("Thank you. Which country is that city in?", None),
)


def speak(generation: Generation, patience: int | None, seconds_per_word: float) -> str:
    """Say whole words as they arrive, until the caller interrupts. Returns what was heard."""
    heard, unsaid, words = "", "", 0
    for token in generation:
        unsaid += token.text
        while word := re.match(r"\s*\S+(?=\s)", unsaid):
            print(word[0], end="", flush=True)
            time.sleep(seconds_per_word)
            heard, unsaid, words = heard + word[0], unsaid[word.end() :], words + 1
            if words == patience:
                return heard
    print(unsaid, end="", flush=True)
    return heard + unsaid


def take_turn(stream: Stream, words: str, patience: int | None, seconds_per_word: float) -> None:
    print(f"caller: {words}\nagent: ", end="", flush=True)
    stream.append(words, role="user")
    # Leaving the block cancels the reply, if it is still being generated.
    with stream.start_generate(max_tokens=MAX_TOKENS, temperature=0) as generation:
        heard = speak(generation, patience, seconds_per_word)
    if len(heard) < len(generation.result().text):
        stream.rewind(keep_chars=len(heard))
        print(" [interrupted]", end="")
    print(f" [position {stream.position}]", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="A scripted call with interruptions.")
    parser.add_argument("--url", default="ws://localhost:8000")
    parser.add_argument("--seconds-per-word", type=float, default=0.3)
    args = parser.parse_args()

    with connect(args.url, system=SYSTEM, window=1024) as stream:
        for words, patience in CALL:
            take_turn(stream, words, patience, args.seconds_per_word)


if __name__ == "__main__":
    main()
