"""The request bodies. `Request` checks their song fields, and its `FIELDS` describe them in the API's reference."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import fastapi
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from ...common.checks import check_keys
from ...common.errors import RequestError
from ...common.files import decode_text, parse_json
from ...protocol_yue2 import MUSIC
from ...song.arguments import make_request
from ...song.fields import FieldSpec
from ...song.release import MAX_PICTURE_BYTES
from ...song.request import FIELDS, RECORDING_KINDS, Request, request_fields
from .errors import ApiError
from .formats import MEDIA_TYPES, UNCOMPRESSED, check_format

MAX_BODY_BYTES = 2**20
# The longest recording, 20 minutes, takes 220 MiB as a stereo WAV of 16 bits at 48 kHz.
MAX_UPLOAD_BYTES = 256 * 2**20
PICTURE_TYPES = ("image/jpeg", "image/png")
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
EXTRA_PARAMS = [name for name in FIELDS if name not in ("style", "lyrics", "seed", "id", "title")]
NO_REFERENCE = "not supported: YuE2 takes no reference, so describe the sound in instructions"


def describe_spec(spec: FieldSpec) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": JSON_TYPES[spec.kind], "description": spec.description}
    if spec.bounds is not None:
        schema["minimum"], schema["maximum"] = spec.bounds
    if spec.choices is not None:
        schema["enum"] = list(spec.choices)
    return schema


def describe_object(
    names: Iterable[str], others: Mapping[str, FieldSpec] | None = None, **more: object
) -> dict[str, Any]:
    """The schema of an object that has these fields of a request, and `others`."""
    specs = {name: FIELDS[name] for name in names} | dict(others or {})
    properties = {name: describe_spec(spec) for name, spec in specs.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


def document_body(schema: dict[str, Any], *media_types: str) -> dict[str, Any]:
    """The body's entry in the OpenAPI document. FastAPI's own parsing would come before the key and the size limit."""
    content = {kind: {"schema": schema} for kind in media_types or ["application/json"]}
    return {"requestBody": {"required": True, "content": content}}


STOP_AFTER = {"stop_after": FieldSpec(str, "stop after the score, to sing it later", choices=("abc",))}
JOB_SCHEMA = describe_object(
    FIELDS,
    STOP_AFTER,
    description="A request file's object, which may also have num_inference_steps. The seed is random if absent.",
    required=["style"],
    example={"style": "slow folk, low voice", "lyrics": "[Verse]\nThe kettle hums", "audio_duration": 30},
)
SING_SCHEMA = describe_object(FIELDS, description="The fields that differ from the job's own, if any.", example={})
EDIT_SCHEMAS = {
    "retake": describe_object(
        ("seed", "num_inference_steps", "style", "instrumental"),
        {
            "start": FieldSpec(float, "of the part, in seconds"),
            "end": FieldSpec(float, "of the part, in seconds"),
            "section": FieldSpec(str, "instead of start and end, such as 'chorus 2'"),
            "lyrics": FieldSpec(str, "the song's whole new lyrics, or with section, that section's"),
            "abc": FieldSpec(str, "the song's whole new score"),
            "keep_length": FieldSpec(bool, "the song keeps its length; by default, if it was made to one"),
        },
        example={"section": "chorus"},
    ),
    "extend": describe_object(
        ("seed", "num_inference_steps"),
        {
            "seconds": FieldSpec(float, "how much to add"),
            "lyrics": FieldSpec(str, "the words of the new part"),
            "keep": FieldSpec(float, "go on from this time, in seconds, instead of from the end"),
        },
        required=["seconds"],
        example={"seconds": 30},
    ),
}
COVER_REQUEST = describe_object(
    [name for name in FIELDS if name not in ("abc", "abc_prefix", "meter")],
    {
        "recording_kind": FieldSpec(str, "if absent, the sound decides", choices=RECORDING_KINDS),
        "language": FieldSpec(str, "of the words, which are heard if there are no lyrics; detected if absent"),
        **STOP_AFTER,
    },
    required=["style"],
)
COVER_SCHEMA = {
    "type": "object",
    "properties": {"recording": {"type": "string", "format": "binary"}, "request": COVER_REQUEST},
    "required": ["recording", "request"],
}


def drop_nulls(values: object, where: str) -> dict[str, Any]:
    """Null stands for a field that was left out."""
    if not isinstance(values, dict):
        raise RequestError(f"{where} must be a JSON object, not {type(values).__name__}")
    return {name: value for name, value in values.items() if value is not None}


async def stream_body(
    connection: fastapi.Request, media_types: Iterable[str], limit: int, code: str = "wrong_media_type"
) -> AsyncGenerator[bytes, None]:
    if connection.headers.get("content-type", "").split(";")[0].strip().lower() not in media_types:
        raise ApiError(415, code, f"send the body with 'Content-Type: {' or '.join(media_types)}'")
    declared, size = connection.headers.get("content-length", ""), 0
    too_large = ApiError(413, "body_too_large", f"the body is over the limit of {limit // 2**20} MiB")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    try:
        async for part in connection.stream():
            if (size := size + len(part)) > limit:
                raise too_large
            yield part
    except ClientDisconnect:
        raise RequestError("the body is cut off") from None


async def read_body(connection: fastapi.Request) -> bytes:
    return b"".join([part async for part in stream_body(connection, ["application/json"], MAX_BODY_BYTES, "not_json")])


async def read_picture(connection: fastapi.Request) -> bytes:
    return b"".join([part async for part in stream_body(connection, PICTURE_TYPES, MAX_PICTURE_BYTES)])


async def read_upload(connection: fastapi.Request) -> tuple[bytes, bytes]:
    """A form's request and its recording. The name that the client gives the file is never used."""
    parts = stream_body(connection, ["multipart/form-data"], MAX_UPLOAD_BYTES)
    first = await anext(parts, b"")  # This checks the type, which the parser takes for granted.

    async def all_parts() -> AsyncGenerator[bytes, None]:
        yield first
        async for part in parts:
            yield part

    try:
        form = await MultiPartParser(connection.headers, all_parts(), max_files=2, max_fields=2).parse()
    except (MultiPartException, FormParserError) as error:
        raise RequestError(f"the form cannot be read: {error}") from None
    try:
        if sorted(name for name, _ in form.multi_items()) != ["recording", "request"]:
            raise RequestError("the form must have two parts: recording, a file, and request, a JSON object")
        if not isinstance(recording := form["recording"], UploadFile):
            raise RequestError("recording must be an uploaded file, and not a path or a URL")
        request = form["request"]
        body = await request.read(MAX_BODY_BYTES + 1) if isinstance(request, UploadFile) else request.encode()
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, "body_too_large", f"request is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
        return body, await recording.read()
    finally:
        await form.close()


Body = Annotated[bytes, fastapi.Depends(read_body)]


def parse_body(data: bytes) -> dict[str, Any]:
    return drop_nulls(parse_json(decode_text(data, "the body"), "the body"), "the request")


def read_song_fields(values: dict[str, Any], where: str) -> dict[str, Any]:
    """A request file's fields, and the number of steps, which the command line takes as a flag."""
    steps = values.pop("num_inference_steps", None)
    return request_fields(values, where, folder=None) | {"num_inference_steps": steps}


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
    seed: Annotated[object, WithJsonSchema(describe_spec(FIELDS["seed"]))] = None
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
