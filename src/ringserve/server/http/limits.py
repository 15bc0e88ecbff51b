"""How much HTTP clients may ask for. docs/limits.md lists these with all the others."""

SPARE_CONNECTIONS = 2048  # beyond one for each stream and each request that may be queued
MAX_HEAD_BYTES = 64 << 10  # a request's line and headers
HEAD_TIMEOUT = 30.0  # seconds for them
UNREAD_TIMEOUT = 300.0  # seconds for which a client may take no byte of what waits for it

MAX_BODY_BYTES = 16 << 20
BODY_TIMEOUT = 60.0  # seconds without a byte of the body
MIN_BODY_RATE = 8 << 10  # bytes a second on average, after a grace of BODY_TIMEOUT
# The bodies of all requests under way, and apart from them all frames that are still arriving.
MAX_HELD_BYTES = 1 << 30
# Larger requests take turns on a thread of their own, so that they cannot delay small ones.
LARGE_BODY_BYTES = 256 << 10

# Counted anywhere in a body, before it is parsed. Each may become an object of up to a hundred
# bytes, and the parser holds the GIL until it has made them all.
MAX_JSON_BRACKETS = 500_000  # `[` and `{`
MAX_JSON_STRINGS = 500_000
MAX_JSON_COMMAS = 2_000_000

MAX_PROMPTS = 512
MAX_TOTAL_CHOICES = 1024  # prompts times n
MAX_LABEL_LENGTH = 1024  # of model, user, cache_salt and request_id
MAX_SOCKET_REQUESTS = 64  # unfinished responses on one socket
MAX_RUNNING_LANES = 16  # of those, the ones that run at once

# A reply that is not streamed is held whole. Each token and each listed alternative is one entry.
MAX_REPLY_ENTRIES = 500_000
MAX_TOKENIZED = 2_000_000  # tokens in a reply of /tokenize
