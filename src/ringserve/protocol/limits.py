"""The limits of the stream protocol."""

MAX_PINS = 64
DEFAULT_RECALL_TOKENS = 1024
MAX_SCORED_TOKENS = 32_768  # in an append with `logprobs`, whose scores make one reply
MAX_FRAME_BYTES = 2 << 20
MAX_JSON_DEPTH = 64
MAX_NAME_LENGTH = 256  # characters of an id, a pin's name, a tool_call_id or a user

MAX_QUEUED_COMMANDS = 4096
MAX_QUEUED_BYTES = 4 << 20
MAX_REPLAY_BYTES = 256 << 10
# A stream pauses long before unsent replies could push the sent ones out of the log, so a resume
# still finds those that were lost with the socket.
MAX_UNSENT_BYTES = 32 << 10

MAX_REMEMBERED_ENDINGS = 16_384

FIRST_FRAME_SECONDS = 10.0
STALL_SECONDS = 1.0  # how long a full queue that cannot drain may keep a cancel or an ack unread
FAREWELL_SECONDS = 30.0  # for a socket to take its last replies


def published(idle_timeout: float) -> dict[str, float]:
    """`opened.limits`."""
    return {
        "max_frame_bytes": MAX_FRAME_BYTES,
        "max_queued_commands": MAX_QUEUED_COMMANDS,
        "max_queued_bytes": MAX_QUEUED_BYTES,
        "max_replay_bytes": MAX_REPLAY_BYTES,
        "max_pins": MAX_PINS,
        "idle_timeout": idle_timeout,
    }
