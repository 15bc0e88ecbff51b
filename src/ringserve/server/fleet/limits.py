"""The limits of what peers send one another."""

PATH = "/fleet"

MAX_PEERS = 256  # addresses
MIN_KEY_LENGTH = 32
MAX_GREETING_BYTES = 1 << 10  # of a message from one who has not proved itself yet
MAX_MESSAGE_BYTES = 64 << 20  # a stream's state may have its recall's bytes besides
MAX_ARRIVALS = 8  # streams on their way in at once; others wait
PARTS_AHEAD = 16  # of one stream, between the core and the link

CONNECT_SECONDS = 3.0  # to connect to a peer and prove both sides
SILENCE_SECONDS = 15.0  # for each message after that
HOLD_SECONDS = 60.0  # for which a peer's query may hold arrivals back
RESUME_SECONDS = 10.0  # for which a resume waits for a stream that is on the move
