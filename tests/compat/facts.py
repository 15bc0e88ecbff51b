"""A public surface as a set of one-line facts, which a later version may add to."""

# Programs branch on the values of these fields, so the values are facts too.
ENUMERATED = {"type", "object", "code", "role", "event", "outcome", "finish_reason", "v", "version"}
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def json_facts(name, value, path=""):
    """The path and the type of everything in a JSON value."""
    facts = {f"{name} {path}: {JSON_TYPES.get(type(value), 'number')}"} if path else set()
    if isinstance(value, dict):
        for key, item in value.items():
            facts |= json_facts(name, item, f"{path}.{'<token id>' if key.isdigit() else key}")
    elif isinstance(value, list):
        for item in value:
            facts |= json_facts(name, item, f"{path}[]")
    elif value is not None and path.rpartition(".")[2] in ENUMERATED:
        facts.add(f"{name} {path} = {value}")
    return facts


def breaks(recorded, current):
    """What `current` has lost, and what it newly demands of a caller."""
    # A field that was always null may gain a value.
    nullable = {fact.rpartition(": ")[0] + ": null" for fact in current if ": " in fact}
    lost = {fact for fact in recorded - current - nullable if " requires " not in fact}
    demanded = {
        fact
        for fact in current - recorded
        if " requires " in fact and fact.partition(" requires ")[0] in recorded
    }
    return sorted(f"lost: {fact}" for fact in lost) + sorted(f"new: {fact}" for fact in demanded)
