from ringserve.frontend.llm import LLM
from ringserve.frontend.llm_outputs import CompletionOutput, Logprob, RequestOutput

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput"]
