"""The flags of every command, and the JSON that commands print."""

import argparse
import contextlib
import json
import subprocess
import sys
from importlib.metadata import entry_points
from unittest import mock

from tests.compat.facts import json_facts
from tests.support.server import environment

SMALL = ["--threads", "1", "--kv-cache-memory-bytes", "16M", "--window", "128"]
TEXT = "09:15 INFY 1502.30\n09:16 TCS 3890.15\n"


def ringserve(*arguments, stdin=""):
    command = [sys.executable, "-m", "ringserve", *map(str, arguments)]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment())
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def flag_facts():
    top = _parser()
    [commands] = [each for each in top._actions if isinstance(each, argparse._SubParsersAction)]
    facts = {f"ringserve {flag}" for action in top._actions for flag in action.option_strings}
    for command in commands.choices:
        facts.add(f"ringserve {command}")
        for action in _parser(command)._actions:
            facts |= _action_facts(f"ringserve {command}", action)
    return facts


def _parser(*command):
    """The argparse parser that the console script builds for a command."""
    [script] = entry_points(group="console_scripts", name="ringserve")
    stop = mock.patch.object(
        argparse.ArgumentParser, "print_help", autospec=True, side_effect=SystemExit
    )
    with stop as print_help, contextlib.suppress(SystemExit):
        script.load()([*command, "--help"])
    return print_help.call_args.args[0]


def _action_facts(command, action):
    names = action.option_strings or [action.metavar]
    value = {0: "", "+": " VALUE...", "*": " VALUE..."}.get(action.nargs, " VALUE")
    facts = {f"{command} {name}{value if action.option_strings else ''}" for name in names}
    if action.required:
        facts.add(f"{command} requires {names[0]}")
    if isinstance(action.default, str | int | float) and action.default != argparse.SUPPRESS:
        facts.add(f"{command} {names[0]} defaults to {action.default}")
    listed = str(action.metavar).startswith("{") and action.metavar.strip("{}").split(",")
    return facts | {f"{command} {names[0]} {choice}" for choice in action.choices or listed or ()}


def output_facts(model):
    plan = ["plan", "llama-8b", "--hardware", "h100", "--json"]
    sizes = ["--decode-tokens", 4, "--prefill-tokens", 8, "--batch-size", 2, "--output-len", 2]
    commands = {
        "plan": [*plan, "--streams", 500, "--node-price", "2 crore", "--running-cost", "9 L/year"],
        "plan --simulate": [*plan, "--simulate", "--num-prompts", 3, "--output-len", 8],
        "bench": ["bench", model, *SMALL, "--json", "--rounds", 1, *sizes],
        "perplexity": ["perplexity", model, *SMALL, "--json", "--file", "-"],
        "watch": ["watch", model, *SMALL, "--json", "--ask", "Any news?", "--max-tokens", 4],
    }
    facts = set()
    for name, arguments in commands.items():
        facts |= json_facts(name, json.loads(ringserve(*arguments, stdin=TEXT)))
    return facts


def verify_facts(model):
    return json_facts("verify", json.loads(ringserve("verify", model, *SMALL, "--json")))
