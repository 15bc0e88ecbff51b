"""The responses that a later one may go on from."""

from dataclasses import dataclass
from typing import Any

from ringserve.server.http.limits import MAX_BODY_BYTES
from ringserve.server.openai.responses.items import count_system_messages
from ringserve.text.messages import MAX_MESSAGES, Message

# Beyond this, a conversation on a ring forgets the turns that left its window long ago.
LONG_HISTORY = 2048  # messages


@dataclass(frozen=True)
class StoredResponse:
    response: dict[str, Any]
    messages: list[Message]  # the conversation up to the response's end, without instructions
    size: int  # of the requests and replies that made them, in bytes


def shortened(stored: StoredResponse, window: int | None) -> tuple[list[Message], int]:
    """The messages to go on from, and their size.

    A ring takes a conversation of any length, but each turn renders all its messages. So a very
    long one loses its oldest turns, at the price of reading the rest once more.
    """
    messages, size = stored.messages, stored.size
    if window is None:
        return messages, size
    share = 2 * window / stored.response["usage"]["total_tokens"]
    is_full = len(messages) > 0.9 * MAX_MESSAGES or size > MAX_BODY_BYTES
    if not is_full and (len(messages) <= LONG_HISTORY or share > 0.5):
        return messages, size
    share, first = min(share, 0.5), count_system_messages(messages)
    lengths = [len(str(message)) for message in messages]
    start, wanted = len(messages), share * sum(lengths)
    while start > first and (wanted > 0 or messages[start]["role"] != "user"):
        start -= 1
        wanted -= lengths[start]
    return messages[:first] + messages[start:], sum(lengths[:first] + lengths[start:])
