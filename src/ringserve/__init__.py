"""ringserve: an LLM server whose streams never end."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringserve.frontend.llm import LLM
    from ringserve.request import SamplingParams, StructuredOutputsParams

__version__ = "0.1.0"
__all__ = ["LLM", "SamplingParams", "StructuredOutputsParams", "__version__"]

# Imported on first use, so that `ringserve.client` loads no engine code.
_HOMES = {
    "LLM": "ringserve.frontend.llm",
    "SamplingParams": "ringserve.request",
    "StructuredOutputsParams": "ringserve.request",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ringserve' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
