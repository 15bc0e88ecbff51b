"""The sampling fields that stream frames and HTTP bodies share. SamplingParams checks ranges."""

import dataclasses
from typing import Annotated, Any

from pydantic import BaseModel, Field

from ringserve.request import SamplingParams, StructuredOutputsParams

JsonObject = dict[str, Any]
# fail_fast: a million wrong entries must not become a million error records.
TokenIds = Annotated[
    list[Annotated[int, Field(strict=True, ge=0, lt=1 << 31)]], Field(fail_fast=True)
]
Strings = Annotated[list[str], Field(fail_fast=True)]
Objects = Annotated[list[JsonObject], Field(fail_fast=True)]

PARAM_NAMES = frozenset(field.name for field in dataclasses.fields(SamplingParams))


class StructuredOutputFields(BaseModel):
    json_schema: JsonObject | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None

    def params(self) -> StructuredOutputsParams:
        return StructuredOutputsParams(**self.model_dump(by_alias=True))


class SamplingFields(BaseModel):
    """None leaves the choice to the operator's flags and the model's files."""

    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | Strings | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    response_format: JsonObject | None = None

    def sampling_values(self) -> dict[str, Any]:
        """The fields that SamplingParams has too. The reply's plan adds the grammar."""
        values = {name: value for name, value in self if name in PARAM_NAMES and value is not None}
        return values | {"structured_outputs": None}
