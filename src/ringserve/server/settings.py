"""What the operator chose for the server, beyond the engine's flags."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model_names: tuple[str, ...]
    root_path: str
    shutdown_timeout: float
    log_level: str
    openapi: bool
    allow_credentials: bool
