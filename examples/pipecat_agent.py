"""A Pipecat agent with a tool, whose caller interrupts.

    pip install pipecat-ai
    python examples/pipecat_agent.py --url ws://localhost:8000

Pipecat's own Responses service talks to the server, unmodified. After an interruption it sends the
conversation as it was heard, and the server computes only what differs. The call is scripted, and
printing stands in for speech: a real agent adds a transport and speech services to the pipeline.
"""

import argparse
import asyncio
import os
import sys

from loguru import logger
from pipecat.frames.frames import (
    EndFrame,
    Frame,
    LLMFullResponseEndFrame,
    LLMMessagesAppendFrame,
    LLMTextFrame,
    LLMUpdateSettingsFrame,
    MetricsFrame,
)
from pipecat.metrics.metrics import LLMUsageMetricsData
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.responses.llm import OpenAIResponsesLLMService
from pipecat.turns.user_turn_strategies import ExternalUserTurnStrategies
from pipecat.workers.runner import WorkerRunner

SYSTEM = "You answer the telephone for a travel agency. Speak in plain sentences."

# What the caller says, after how many tokens of the reply they interrupt, and the tool choice.
# A small model seldom calls a tool at the right moment, so the script decides for it.
CALL = (
    ("Tell me all about visiting Paris in spring.", 8, "none"),
    ("Sorry, I meant Rome. What is the weather there?", None, "required"),
    ("Thank you. Which country is that city in?", None, "none"),
)


class Speaker(FrameProcessor):
    """Stands where text-to-speech would. Only what it lets through enters the conversation."""

    def __init__(self) -> None:
        super().__init__()
        self.patience: int | None = None
        self.turn_ended = asyncio.Event()
        self._spoken = 0

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, LLMTextFrame):
            if self._spoken == self.patience:
                print(" [interrupted]", end="")
                await self.broadcast_interruption()
                self._end_turn()
                return
            print(frame.text, end="", flush=True)
            self._spoken += 1
        await self.push_frame(frame, direction)
        if isinstance(frame, LLMFullResponseEndFrame) and self._spoken:
            self._end_turn()
        elif isinstance(frame, MetricsFrame):
            for usage in (
                each.value for each in frame.data if isinstance(each, LLMUsageMetricsData)
            ):
                print(
                    f" [{usage.cache_read_input_tokens} of {usage.prompt_tokens} cached] ", end=""
                )

    def _end_turn(self) -> None:
        self._spoken = 0
        self.turn_ended.set()


async def hold_call(url: str, model: str) -> None:
    # Pipecat merges `extra` into each request. `window` puts the conversation on a ring.
    extra = {"window": 1024, "parallel_tool_calls": False}
    llm = OpenAIResponsesLLMService(
        ws_url=f"{url}/v1/responses",
        base_url=f"{url.replace('ws', 'http', 1)}/v1",
        api_key=os.environ.get("VLLM_API_KEY", "EMPTY"),
        settings=OpenAIResponsesLLMService.Settings(
            model=model,
            system_instruction=SYSTEM,
            temperature=0,
            max_completion_tokens=96,
            extra=extra,
        ),
    )

    async def choose_tools(tool_choice: str) -> None:
        change = OpenAIResponsesLLMService.Settings(extra={"tool_choice": tool_choice})
        await llm.queue_frame(LLMUpdateSettingsFrame(delta=change))

    async def get_weather(params: FunctionCallParams, city: str) -> None:
        """The weather in a city.

        Args:
            city: The city's name.
        """
        print(f"[get_weather({city})]", end="")
        await choose_tools("none")
        await params.result_callback({"city": city, "celsius": 21, "sky": "clear"})

    user, assistant = LLMContextAggregatorPair(
        LLMContext(tools=[get_weather]),
        user_params=LLMUserAggregatorParams(user_turn_strategies=ExternalUserTurnStrategies()),
    )
    speaker = Speaker()
    worker = PipelineWorker(
        Pipeline([user, llm, speaker, assistant]),
        params=PipelineParams(enable_metrics=True, enable_usage_metrics=True),
        enable_rtvi=False,
    )

    started = asyncio.Event()
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())

    async def play_caller() -> None:
        await started.wait()
        for words, speaker.patience, tool_choice in CALL:
            await choose_tools(tool_choice)
            print(f"caller: {words}\nagent: ", end="", flush=True)
            speaker.turn_ended.clear()
            message = {"role": "user", "content": words}
            await worker.queue_frame(LLMMessagesAppendFrame([message], run_llm=True))
            await speaker.turn_ended.wait()
            await asyncio.sleep(0.3)  # the caller draws breath
            print()
        await worker.queue_frame(EndFrame())

    runner = WorkerRunner()
    await runner.add_workers(worker)
    await asyncio.gather(runner.run(), play_caller())


def main() -> None:
    parser = argparse.ArgumentParser(description="A scripted Pipecat call with an interruption.")
    parser.add_argument("--url", default="ws://localhost:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args = parser.parse_args()
    logger.remove()  # Pipecat's debug log repeats the whole conversation
    logger.add(sys.stderr, level="WARNING")
    asyncio.run(hold_call(args.url, args.model))


if __name__ == "__main__":
    main()
