"""The Python names and signatures that the docs, the examples and every `__all__` offer."""

import dataclasses
import inspect
import typing
from importlib import import_module

# Modules, each with its public names, or None for those in its `__all__`.
PUBLIC = {
    "ringserve": None,
    "ringserve.client": None,
    "ringserve.client.langgraph": ["ChatRingserve"],
    "ringserve.config": ["EngineConfig"],
    "ringserve.engine.llm": None,
    "ringserve.errors": [
        *("RingserveError", "StartupError", "RequestError", "OverloadedError", "EngineError"),
    ],
}
# The names in these modules' `__all__` stay importable, but their signatures are internal.
IMPORTABLE = (
    "ringserve.backends.cpu",
    "ringserve.backends.cuda",
    "ringserve.backends.torch",
    "ringserve.engine.sessions",
    "ringserve.scheduling.scheduler",
    "ringserve.text.replies",
)
# Only the client builds these, from arguments of internal types.
_NOT_CONSTRUCTED = {"Stream", "AsyncStream", "Generation", "AsyncGeneration"}
_PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__"}
_PROTOCOLS |= {"__iter__", "__next__", "__aiter__", "__anext__", "__await__"}


def python_facts():
    facts = set()
    for module_name in (*PUBLIC, *IMPORTABLE):
        module = import_module(module_name)
        for name in PUBLIC.get(module_name) or module.__all__:
            value, path = getattr(module, name), f"{module_name}.{name}"
            facts.add(path)
            if module_name in PUBLIC and callable(value):
                describe = _class_facts if inspect.isclass(value) else _call_facts
                facts |= describe(path, value)
    return facts


def _class_facts(path, cls):
    if typing.is_typeddict(cls):
        keys = {f"{path}[{key}]" for key in cls.__optional_keys__ | cls.__required_keys__}
        return keys | {f"{path} requires {key}" for key in cls.__required_keys__}
    facts = set()
    if issubclass(cls, Exception):
        facts |= {f"{path} is a {base.__name__}" for base in cls.__mro__[1:-2]}
    ours = [base for base in cls.__mro__ if base.__module__.startswith("ringserve")]
    if dataclasses.is_dataclass(cls):
        facts |= {f"{path}.{field.name}" for field in dataclasses.fields(cls)}
    if hasattr(cls, "model_fields"):  # a pydantic model
        own = cls.model_fields.keys() & inspect.get_annotations(cls).keys()
        facts |= {f"{path}.{name}" for name in own}
    elif cls.__name__ not in _NOT_CONSTRUCTED and any("__init__" in vars(base) for base in ours):
        facts |= _call_facts(path, cls)
    for name in {name for base in ours for name in vars(base)}:
        if name in _PROTOCOLS or not name.startswith(("_", "model_")):
            facts.add(f"{path}.{name}")
            if name not in _PROTOCOLS and inspect.isroutine(member := getattr(cls, name)):
                facts |= _call_facts(f"{path}.{name}", member)
    return facts


def _call_facts(path, function):
    facts = {f"{path} is async"} if inspect.iscoroutinefunction(function) else set()
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for index, parameter in enumerate(parameters):
        name, kind, default = parameter.name, parameter.kind, parameter.default
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts.add(f"{path}({'*' if kind is parameter.VAR_POSITIONAL else '**'})")
            continue
        if kind is not parameter.KEYWORD_ONLY:
            facts.add(f"{path}(argument {index + 1} is {name})")
        if kind is not parameter.POSITIONAL_ONLY:
            facts.add(f"{path}({name}=)")
        if default is parameter.empty:
            facts.add(f"{path} requires {name}")
        elif isinstance(default, str | int | float):
            facts.add(f"{path}({name}={default!r})")
    return facts


def object_facts(model):
    """What only a live object shows: the tokenizer's methods, and attributes set at run time."""
    from ringserve import LLM
    from ringserve.client import StreamError
    from ringserve.errors import OverloadedError

    with LLM(model, threads=1, kv_cache_memory_bytes=16 << 20) as llm, llm.stream() as stream:
        tokenizer = llm.get_tokenizer()
        objects = {
            "Stream": stream,
            "StreamError": StreamError("failed"),
            "OverloadedError": OverloadedError("full"),
        }
        facts = {
            f"{kind}().{name}"
            for kind, value in objects.items()
            for name in dir(value)
            if not name.startswith("_") and not hasattr(Exception, name)
        }
        for name in ("encode", "decode"):
            path = f"LLM.get_tokenizer().{name}"
            facts |= {path} | _call_facts(path, getattr(tokenizer, name))
    return facts
