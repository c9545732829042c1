"""The two request bodies. `Request` checks their song fields, and its `FIELDS` describe them in the API's reference."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import fastapi
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema
from starlette.requests import ClientDisconnect

from ...common.checks import check_keys
from ...common.errors import RequestError
from ...common.files import decode_text, parse_json
from ...protocol_yue2 import MUSIC
from ...song.arguments import make_request
from ...song.request import FIELDS, Request, request_fields, require_texts
from .errors import ApiError
from .formats import MEDIA_TYPES, UNCOMPRESSED, check_format

MAX_BODY_BYTES = 2**20
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
EXTRA_PARAMS = [name for name in FIELDS if name not in ("style", "lyrics", "seed", "id", "title")]
NO_REFERENCE = "not supported: YuE2 takes no reference, so describe the sound in instructions"


def describe_field(name: str) -> dict[str, Any]:
    spec = FIELDS[name]
    schema: dict[str, Any] = {"type": JSON_TYPES[spec.kind], "description": spec.description}
    if spec.bounds is not None:
        schema["minimum"], schema["maximum"] = spec.bounds
    if spec.choices is not None:
        schema["enum"] = list(spec.choices)
    return schema


def describe_object(names: Iterable[str], **more: object) -> dict[str, Any]:
    properties = {name: describe_field(name) for name in names}
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


JOB_SCHEMA = describe_object(
    FIELDS,
    description="A request file's object, which may also have num_inference_steps. The seed is random if absent.",
    required=["style"],
    example={"style": "slow folk, low voice", "lyrics": "[Verse]\nThe kettle hums", "audio_duration": 30},
)


def drop_nulls(values: object, where: str) -> dict[str, Any]:
    """Null stands for a field that was left out."""
    if not isinstance(values, dict):
        raise RequestError(f"{where} must be a JSON object, not {type(values).__name__}")
    return {name: value for name, value in values.items() if value is not None}


async def read_body(connection: fastapi.Request) -> bytes:
    # Browsers let any page post the other types to any server.
    if connection.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "not_json", "send the body with 'Content-Type: application/json'")
    body = bytearray()
    try:
        async for part in connection.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, "body_too_large", f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
    except ClientDisconnect:
        raise RequestError("the body is cut off") from None
    return bytes(body)


def parse_body(data: bytes) -> dict[str, Any]:
    return drop_nulls(parse_json(decode_text(data, "the body"), "the body"), "the request")


def read_song_fields(values: dict[str, Any], where: str) -> dict[str, Any]:
    """A request file's fields, and the number of steps, which the command line takes as a flag."""
    steps = values.pop("num_inference_steps", None)
    return request_fields(values, where, folder=None) | {"num_inference_steps": steps}


def read_job_body(data: bytes, defaults: Mapping[str, Any]) -> Request:
    fields = read_song_fields(parse_body(data), "the request")
    require_texts(fields, "the request")
    return make_request(fields, defaults=defaults)


class SpeechBody(BaseModel):
    """The speech request of OpenAI and vLLM-Omni. In extra_params, cot is 'off' unless given."""

    model_config = ConfigDict(
        strict=True,
        json_schema_extra={"example": {"input": "[Verse]\nThe kettle hums", "instructions": "slow folk, low voice"}},
    )

    model: object = Field(None, description="ignored: a server has one model")
    input: str = Field(description="the lyrics")
    instructions: str = Field(description="the style")
    voice: Annotated[Literal["default", ""], BeforeValidator(lambda voice: str(voice).strip().lower())] = Field(
        "default", description="describe the voice in instructions"
    )
    ref_audio: None = Field(None, description=NO_REFERENCE)
    ref_text: None = Field(None, description=NO_REFERENCE)
    response_format: Annotated[str, BeforeValidator(check_format)] = Field(
        "wav", description="48 kHz stereo", json_schema_extra={"enum": [*MEDIA_TYPES]}
    )
    speed: Literal[1] = Field(1, description="set the tempo with extra_params.bpm")
    seed: Annotated[object, WithJsonSchema(describe_field("seed"))] = None
    max_new_tokens: int | None = Field(
        None, ge=1, le=MUSIC.defaults.max_tokens, description="the most frames of music, 25 to a second"
    )
    stream: bool = Field(False, description="send wav or pcm while the song is being made")
    stream_format: Literal["audio", "sse"] | None = Field(
        None, description="audio is the same as stream; sse sends events"
    )
    extra_params: Annotated[object, WithJsonSchema(describe_object(EXTRA_PARAMS))] = {}

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """The error names the first wrong field, and says what that field is for."""
        check_keys("the request", values := parse_body(data), cls.model_fields)
        try:
            body = cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "value_error":
                raise first["ctx"]["error"] from None
            name = str(first["loc"][0])
            raise RequestError(f"{name}: {first['msg']} ({cls.model_fields[name].description})") from None
        if body.streams and body.stream_format != "sse" and body.response_format not in UNCOMPRESSED:
            raise RequestError(f"a stream's response_format must be wav or pcm, not {body.response_format}")
        return body

    @property
    def streams(self) -> bool:
        return self.stream or self.stream_format is not None

    def to_request(self, defaults: Mapping[str, Any]) -> Request:
        check_keys("extra_params", extra := drop_nulls(self.extra_params, "extra_params"), EXTRA_PARAMS)
        fields = {**read_song_fields(extra, "extra_params"), "style": self.instructions}
        # OpenAI's clients always send an input, so an instrumental's is empty.
        if self.input.strip() or not fields.get("instrumental"):
            fields["lyrics"] = self.input
        if self.max_new_tokens is not None:
            sampling = drop_nulls(fields.get("semantic_sampling", {}), "semantic_sampling")
            if "max_tokens" in sampling or "audio_duration" in fields:
                raise RequestError("give only one of max_new_tokens, semantic_sampling.max_tokens and audio_duration")
            fields["semantic_sampling"] = sampling | {"max_tokens": self.max_new_tokens}
        return make_request(fields | {"seed": self.seed}, defaults={"cot": "off", **defaults})
