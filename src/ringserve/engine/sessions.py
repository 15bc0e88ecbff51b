from ringserve.frontend.sessions.conversation import converse
from ringserve.frontend.sessions.registry import Sessions

__all__ = ["Sessions", "converse"]
