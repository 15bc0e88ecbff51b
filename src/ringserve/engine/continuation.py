"""One run of generated tokens: how each is drawn, what text it adds, and when the run ends."""

import time
from array import array
from collections.abc import Sequence

from ringserve.engine.drafts import HISTORY, Drafter
from ringserve.engine.draws import Draws
from ringserve.engine.services import Services
from ringserve.request import Completion, FinishReason, SamplingParams
from ringserve.step import LogitsRequest
from ringserve.text.detokenizer import CONTEXT_TOKENS, Detokenizer
from ringserve.text.grammar import Grammar
from ringserve.text.stop_strings import StopScanner


class Continuation:
    """`horizon` is the window, if there is one: penalties forget what the model cannot see."""

    def __init__(
        self,
        services: Services,
        params: SamplingParams,
        *,
        prompt: "array[int]",
        seed: int,
        grammar: Grammar | None,
        max_tokens: int,
        horizon: int | None,
    ) -> None:
        self.count = 0
        self.decoded_chars = 0  # including any that are held back or cut by a stop string
        self.finish_reason: FinishReason | None = None if max_tokens else "length"
        self.stop_reason: str | int | None = None
        self.hit_stop_token = False
        self._params = params
        self._grammar = grammar
        self._max_tokens = max_tokens
        self._stop_token_ids = set(params.stop_token_ids or ())
        if not params.ignore_eos or grammar is not None:
            self._stop_token_ids |= services.stop_token_ids
        self._draws = Draws(params, seed, prompt, horizon, self._stop_token_ids)
        self._drafter = None
        if services.speculation is not None:
            self._drafter = Drafter(services.speculation, prompt[-HISTORY:])
        self._detokenizer = Detokenizer(
            services.tokenizer,
            context=prompt[-CONTEXT_TOKENS:],
            skip_special_tokens=params.skip_special_tokens,
        )
        self._scanner = StopScanner(params.stop_strings, params.include_stop_str_in_output)

    @property
    def holding(self) -> bool:
        """Whether some text waits for later tokens."""
        return self._detokenizer.holding or self._scanner.holding

    @property
    def can_be_carried(self) -> bool:
        return (
            self.count + 1 < self._max_tokens
            and self._grammar is None
            and not (self._drafter and self._drafter.pays)
            and not self._draws.depend_on_output
        )

    def logits_requests(self, row: int, draft: Sequence[int], carried: bool) -> list[LogitsRequest]:
        """Each draw is the one that plain decoding would make there, so drafts change no token."""
        draws, grammar, index = self._draws, self._grammar, self.count + carried
        if draft and grammar is not None:
            grammar = grammar.copy()
        logits_requests = []
        for place, guess in enumerate((*draft, None)):
            allowed = grammar.mask() if grammar else None
            draw = draws.draw(index + place, allowed)
            logits_requests.append(LogitsRequest(row + place, draw, logprobs=self._params.logprobs))
            if guess is None or (
                allowed is not None and not allowed[guess // 32] >> guess % 32 & 1
            ):
                break
            draws = draws.after(guess)
            if grammar is not None:
                grammar.accept(guess)
                if grammar.finished:
                    break
        return logits_requests

    def draft(self) -> "array[int]":
        if self._drafter is None:
            return array("i")
        return self._drafter.draft(self._max_tokens - self.count - 1)

    def accept(self, token_id: int) -> str:
        """Take the next token, and return the text that is now safe to send."""
        self.count += 1
        if token_id in self._stop_token_ids:
            self.hit_stop_token = True
            if token_id in (self._params.stop_token_ids or ()):
                self.stop_reason = token_id
            shown = self._params.include_stop_str_in_output
            return (self._pass(self._detokenizer.push(token_id)) if shown else "") + self.end(
                "stop"
            )
        self._draws.accept(token_id)
        if self._drafter is not None:
            self._drafter.accept(token_id)
        text = self._pass(self._detokenizer.push(token_id))
        if self._grammar is not None:
            self._grammar.accept(token_id)
        if self._scanner.matched is not None or (self._grammar and self._grammar.finished):
            return text + self.end("stop")
        if self.count >= self._max_tokens:
            return text + self.end("length")
        return text

    def end(self, reason: FinishReason) -> str:
        """Finish, and return the text that was held back."""
        text = self._pass(self._detokenizer.flush()) if self._scanner.matched is None else ""
        if self._scanner.matched is not None:
            self.finish_reason, self.stop_reason = "stop", self._scanner.matched
            return text
        self.finish_reason = reason
        return text + self._scanner.flush()

    def _pass(self, text: str) -> str:
        self.decoded_chars += len(text)
        if self.count <= self._params.min_tokens and self.finish_reason is None:
            return text  # stop strings do not count yet
        return self._scanner.push(text)


class Stopwatch:
    """Reports one choice's, generate's or ask's latencies."""

    def __init__(self, services: Services) -> None:
        self._observer = services.observer
        self._counters = services.loop.counters
        self._arrived = time.monotonic()
        self._started: float | None = None
        self._last_token: float | None = None

    def started(self, now: float) -> None:
        self._started = self._started or now

    def token(self) -> None:
        now = time.monotonic()
        if self._last_token is None:
            self._observer.first_token(now - self._arrived)
        else:
            self._observer.next_token(now - self._last_token)
        self._last_token = now
        self._counters.generation_tokens += 1

    def finished(self, reason: FinishReason, prompt_tokens: int, generation_tokens: int) -> None:
        now = time.monotonic()
        waited = max(0.0, (self._started or now) - self._arrived)
        self._observer.completed(
            Completion(reason, prompt_tokens, generation_tokens, waited, now - self._arrived)
        )
