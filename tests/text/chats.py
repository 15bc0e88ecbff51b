"""A chat stream's text side, driven by replies that a test writes."""

from ringserve.text.replies import Content, Reasoning, ToolCall, plan_reply
from ringserve.text.transcript import Transcript
from ringserve.text.turns import Turns
from tests.text.styles import say


class ScriptedStream:
    """Has the stream's `ids`, and the `messages` that an HTTP client would have by now."""

    def __init__(self, tokenizer, system=None, tools=None, kwargs=None, parser=None, reach=4096):
        self.ids, transcript = Transcript.open(tokenizer, system, tools, kwargs)
        self.messages = [say("system", system)] if system else []
        self.turns = Turns(transcript, reach)
        self.tokenizer = tokenizer
        options = {"reasoning_parser": parser, "prompt_token_ids": transcript.reply()[0]}
        self.plan = plan_reply(tokenizer, tools=tools, **options)

    def text(self):
        return self.tokenizer.decode(self.ids, skip_special_tokens=False)

    def prompt(self):
        return (self.ids + self.turns.transcript.reply()[0]).tolist()

    def append(self, role, text, call_id=None):
        ids, result = self.turns.transcript.encode(text, role), None if role == "user" else text
        num_dropped, lead_in, content = self.turns.append(
            role, call_id, ids, is_text=True, result=result
        )
        self.ids[len(self.ids) - num_dropped :] = lead_in + content
        self.messages.append(say(role, text, tool_call_id=call_id))
        return num_dropped

    def generate(self, reply):
        """Return its calls."""
        self.ids += self.turns.transcript.reply()[0]
        self.turns.start_reply(self.plan.reasoning_syntax)
        parser, events = self.plan.parser(), []
        for token_id in self.tokenizer.encode_rendered(reply, continues=True):
            self.ids.append(token_id)
            events.append(parser.push(self.tokenizer.token_bytes(token_id).decode()))
            self.turns.add_to_reply(token_id, events[-1])
        events.append(parser.flush())
        self.turns.add_to_reply(None, events[-1])

        content, reasoning, calls = (
            [each for some in events for each in some if isinstance(each, kind)]
            for kind in (Content, Reasoning, ToolCall)
        )
        sent = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
        content, reasoning = ("".join(each.text for each in run) for run in (content, reasoning))
        self.messages.append(say("assistant", content, reasoning=reasoning, tool_calls=sent))
        return calls

    def rewind(self, count):
        del self.ids[len(self.ids) - self.turns.rewind(count) :]
