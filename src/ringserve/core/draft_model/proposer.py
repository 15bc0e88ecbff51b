"""Runs the draft model before a step of the target, for as long as another guess pays."""

import time
from array import array
from collections.abc import Iterator
from contextlib import suppress

from ringserve.config import EngineConfig
from ringserve.core.draft_model.caches import MAX_SEQUENCES, SINKS, DraftCache, DraftCaches
from ringserve.core.draft_model.loading import naming_the_draft
from ringserve.core.draft_model.policy import Acceptance, DraftCosts
from ringserve.core.speculation import DraftModelConfig
from ringserve.execution.runner import Runner
from ringserve.scheduling.budget import MAX_TOKENS_WITH_DRAFTS
from ringserve.scheduling.scheduled import ScheduledSequence
from ringserve.scheduling.sequence import Sequence
from ringserve.step import LogitsRequest, SamplingMetadata, ScoredToken, Step

# The draft model reads about this many tokens in the time that drafting saves on one. A reply
# that may not be long enough to repay the reading gets no drafts.
CATCH_UP_PER_TOKEN = 32
# After this many steps without a draft, one is tried anyway, since only a draft can show that
# drafts pay again.
TRIAL_INTERVAL = 64

_UNTRIED = Acceptance()


def _sampling_metadata(target: Sequence) -> Iterator[SamplingMetadata]:
    """The draft model samples with the target's own seed, penalties and grammar."""
    with suppress(Exception):  # the target's step meets it too, and ends that reply alone
        yield from target.task.sampler.metadata_along(target.draft)


class Draft:
    """One sequence's guesses for one step of the target."""

    def __init__(self, target: Sequence, cache: DraftCache, most: int) -> None:
        self.target = target
        self.cache = cache
        self.chance = 1.0  # that all of the guesses are right
        self.guesses: list[ScoredToken] = []  # the last may be too doubtful to be verified
        self._most = min(most, target.task.sampler.tokens_left - 1)
        target.draft = array("i")
        self._places = _sampling_metadata(target)
        self.metadata = next(self._places, SamplingMetadata())

    def add(self, guess: ScoredToken, least_chance: float) -> bool:
        """Take the next guess, and return whether another may follow it."""
        self.guesses.append(guess)
        self.chance *= self.cache.acceptance.chance(guess.logprob)
        if guess.token_id < 0 or self.chance < least_chance:
            return False
        self.target.draft.append(guess.token_id)
        if (metadata := next(self._places, None)) is None:  # the reply would end with it
            self.target.draft.pop()
            return False
        self.metadata = metadata
        return len(self.target.draft) < self._most

    def learn(self, sampled: "array[int]") -> None:
        """Compare with the tokens that the target chose."""
        for guess, token_id in zip(self.guesses, sampled, strict=False):
            self.cache.acceptance.observe(guess.logprob, guess.token_id == token_id)
            if guess.token_id != token_id:
                break


class DraftModelProposer:
    def __init__(self, config: EngineConfig, draft: DraftModelConfig) -> None:
        """`config` has the draft model's own flags."""
        with naming_the_draft():
            self.runner = runner = Runner(config)
            try:
                window = min(draft.max_model_len, runner.model_config.max_positions - SINKS)
                self.caches = DraftCaches(runner.layout, window)
                runner.pool_bytes()  # on a GPU, this compiles the kernels before any request waits
                runner.allocate(self.caches.num_blocks)
            except BaseException:
                runner.close()
                raise
        cache_bytes = self.caches.num_blocks * runner.layout.block_bytes
        self.memory_bytes = runner.weight_bytes + cache_bytes
        self.description = (
            f"{draft.model} drafts with {runner.weight_format} weights and a window of {window:,}, "
            f"in {self.memory_bytes / 2**20:,.0f} MiB"
        )
        # While this is set the target must not run ahead, since a draft follows a known token.
        self.is_drafting = False
        self._most = draft.num_speculative_tokens
        self._costs = DraftCosts()
        self._drafts: dict[Sequence, Draft] = {}  # until the target has verified them
        self._steps_without_draft = 0
        self._target_free_at = 0.0

    def propose(self, batch: list[ScheduledSequence], room: int) -> None:
        """Set the drafts of the sequences in the target's next step, `room` tokens in all."""
        self.is_drafting = False
        sampling = [each.sequence for each in batch if each.samples] if room > 0 else []
        if not 0 < len(sampling) <= MAX_SEQUENCES:
            return
        self.caches.release_ended()
        step_tokens = sum(each.end - each.start for each in batch)
        chosen, is_trial = self._choose(sampling, step_tokens)
        self.is_drafting = bool(chosen)
        # The first token of a reply does not wait for a draft.
        targets = [each for each in chosen[:room] if each.task.sampler.num_sampled]
        if targets and not any(each.has_placeholder for each in batch):
            most = min(self._most, room // len(targets))
            pairs = zip(targets, self.caches.follow(targets), strict=True)
            drafts = [Draft(target, cache, most) for target, cache in pairs]
            self._drafts.update(zip(targets, drafts, strict=True))
            self._extend(drafts, step_tokens, len(sampling), is_trial)

    def observe(self, batch: list[ScheduledSequence], began: float, ended: float) -> None:
        """Learn from a step of the target, once its tokens have been delivered."""
        began, self._target_free_at = max(began, self._target_free_at), ended
        step_tokens = sampled = 0
        for each in batch:
            sequence = each.sequence
            step_tokens += each.end - each.start + len(each.draft)
            if each.samples:
                sampled += 1 if each.is_void else sequence.num_tokens - each.end
            if (draft := self._drafts.pop(sequence, None)) is not None:
                if not each.is_void:
                    draft.learn(sequence.tokens(each.end, sequence.num_tokens))
                del sequence.draft[:]
        if sampled and step_tokens <= MAX_TOKENS_WITH_DRAFTS:
            self._costs.observe_target(step_tokens, sampled, ended - began)
        self._steps_without_draft += 1

    def wipe(self) -> None:
        """Zero what ended sequences have left in the draft's cache and scratch memory."""
        self._drafts = {each: draft for each, draft in self._drafts.items() if each.task}
        self.caches.release_ended()
        if self.runner.failure is None:
            self.runner.execute(Step(self.caches.scheduler.pool.take_edits()))
            self.runner.wipe_scratch()

    def _choose(self, sampling: list[Sequence], step_tokens: int) -> tuple[list[Sequence], bool]:
        """The sequences to draft for, and whether that is only a trial."""
        caches, worths = self.caches, {}
        for target in sampling:
            left = target.task.sampler.tokens_left - 1
            if left > 0 and caches.missing(target) <= CATCH_UP_PER_TOKEN * left:
                cache = caches.get(target)
                worths[target] = (cache.acceptance if cache else _UNTRIED).mean
                if cache is None and len(sampling) == 1:  # on an idle server, every reply tries
                    self._steps_without_draft = TRIAL_INTERVAL
        chosen = _worth_a_step(worths, *self._costs.in_tokens(step_tokens, len(sampling)))
        if not chosen and worths and self._steps_without_draft >= TRIAL_INTERVAL:
            return [min(worths, key=caches.missing)], True
        return chosen, False

    def _extend(self, drafts: list[Draft], step_tokens: int, sampling: int, is_trial: bool) -> None:
        def costs() -> tuple[float, float]:
            guessed = sum(len(draft.target.draft) for draft in drafts)
            return self._costs.in_tokens(step_tokens + guessed, sampling)

        growing = {draft.cache.sequence: draft for draft in drafts}
        while growing:
            guesses, worths = self._step(growing), {}
            for sequence, draft in growing.items():
                sequence.paused = True
                least_chance = 0.0 if is_trial else costs()[1]
                if sequence in guesses and draft.add(guesses[sequence], least_chance):
                    worths[sequence] = draft.chance * draft.cache.acceptance.mean
            growing = {each: growing[each] for each in _worth_a_step(worths, *costs())}
            for sequence in growing:
                sequence.append(guesses[sequence].token_id)
                sequence.paused = False

    def _step(self, drafts: dict[Sequence, Draft]) -> dict[Sequence, ScoredToken]:
        """One step of the draft model. A ring that is still catching up makes no guess."""
        began, scheduler = time.monotonic(), self.caches.scheduler
        batch = scheduler.schedule()
        step, guessing, rows = Step(scheduler.pool.take_edits()), [], 0
        for each in batch:
            rows += each.end - each.start
            step.chunks += each.chunks
            if each.samples:
                guessing.append(each.sequence)
                metadata = drafts[each.sequence].metadata
                step.logits_requests.append(LogitsRequest(rows - 1, metadata, logprobs=0))
        result = self.runner.execute(step)
        scheduler.commit(batch, ())
        if rows <= 3 * len(batch):  # a longer step was catching up, which is paid for only once
            self._costs.observe_draft(time.monotonic() - began)
            self._steps_without_draft = 0
        return dict(zip(guessing, result.tokens, strict=True))


def _worth_a_step(
    worths: dict[Sequence, float], step_cost: float, guess_cost: float
) -> list[Sequence]:
    """The sequences whose next guess is worth verifying, if together they pay for a draft step."""
    gains = {each: worth - guess_cost for each, worth in worths.items() if worth > guess_cost}
    return list(gains) if sum(gains.values()) > step_cost else []
