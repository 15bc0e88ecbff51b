"""What the operator chose for the server, beyond the engine's flags."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model_names: tuple[str, ...]
    root_path: str
    shutdown_timeout: float
    shutdown_delay: float
    log_level: str
    openapi: bool
    allow_credentials: bool
    allowed_methods: Sequence[str]  # for pages of the allowed origins
    allowed_headers: Sequence[str]
    keep_alive: float  # seconds for which an idle connection stays open
    stores_responses: bool
    forces_usage: bool  # in every chunk of a streamed completion
    names_tokens_by_id: bool  # in log-probabilities
    hides_unusable_tools: bool  # from the prompt, when tool_choice is "none"
