"""The two request bodies. Their song fields are made from `Request`'s, and are checked by the same rules."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    create_model,
    field_validator,
    model_validator,
)

from ...common.checks import check_integer, check_keys
from ...common.errors import RequestError
from ...common.files import decode_text, parse_json
from ...protocol_yue2 import MUSIC
from ...song.arguments import make_request
from ...song.request import FIELDS, Request, request_fields, require_texts
from .formats import COMPRESSED, MEDIA_TYPES, check_format

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
MAX_FRAMES = MUSIC.defaults.max_tokens


def without_nulls(values: object, where: str) -> dict[str, Any]:
    """Null stands for a field that was left out."""
    if not isinstance(values, dict):
        raise RequestError(f"{where} must be a JSON object, not {type(values).__name__}")
    return {name: value for name, value in values.items() if value is not None}


def song_fields(values: dict[str, Any], where: str) -> dict[str, Any]:
    """A request file's fields, and the number of steps, which the command line takes as a flag."""
    steps = values.pop("num_inference_steps", None)
    return without_nulls(request_fields(values, where, folder=None) | {"num_inference_steps": steps}, where)


def song_field(name: str) -> Any:
    """The annotation for one of `Request`'s fields: its check, and its description and bounds for the schema."""
    spec = FIELDS[name]
    schema: dict[str, object] = {"type": JSON_TYPES[spec.kind], "description": spec.description}
    if spec.bounds is not None:
        schema["minimum"], schema["maximum"] = spec.bounds
    if spec.choices is not None:
        schema["enum"] = list(spec.choices)
    # Sampling overrides stay as they were sent, because max_new_tokens has yet to be added to them.
    check = partial(spec.check, name) if spec.kind is not dict else lambda overrides: overrides
    return Annotated[spec.kind, PlainValidator(check), WithJsonSchema(schema)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises a TypeError or a ValueError whose one line names the first wrong field."""
        try:
            return cls.model_validate(parse_json(decode_text(data, "the body"), "the body"))
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "value_error":
                raise first["ctx"]["error"] from None
            raise RequestError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}


def with_song_fields(model_name: str, names: Iterable[str]) -> Any:
    fields: dict[str, Any] = {name: (song_field(name), ... if name == "style" else None) for name in names}
    return create_model(model_name, __base__=Body, **fields)


SongFields: Any = with_song_fields("SongFields", FIELDS)
Settings: Any = with_song_fields(
    "Settings", [name for name in FIELDS if name not in ("style", "lyrics", "seed", "id", "title")]
)
Seed: Any = song_field("seed")


class JobBody(SongFields):
    """A request file's object, which may also have num_inference_steps. The seed is random if absent."""

    model_config = ConfigDict(
        json_schema_extra={
            "example": {"style": "slow folk, low voice", "lyrics": "[Verse]\nThe kettle hums", "audio_duration": 30}
        }
    )

    @model_validator(mode="before")
    @classmethod
    def _read_as_a_request_file(cls, values: object) -> dict[str, Any]:
        fields = song_fields(without_nulls(values, "the request"), "the request")
        require_texts(fields, "the request")
        return fields

    def request(self, defaults: Mapping[str, Any]) -> Request:
        return make_request(self.given(), defaults=defaults)


class ExtraParams(Settings):
    """The song's other settings. cot is 'off' unless given."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: object) -> dict[str, Any]:
        fields = without_nulls(values, "extra_params")
        check_keys("extra_params", fields, cls.model_fields)
        return song_fields(fields, "extra_params")


class SpeechBody(Body):
    """The speech request of OpenAI and vLLM-Omni."""

    model_config = ConfigDict(
        json_schema_extra={"example": {"input": "[Verse]\nThe kettle hums", "instructions": "slow folk, low voice"}}
    )

    model: object = Field(None, description="ignored: a server has one model")
    input: str = Field(description="the lyrics")
    instructions: str = Field(description="the style")
    voice: Literal["default"] = Field("default", description="the style chooses the voice")
    response_format: Annotated[str, BeforeValidator(check_format)] = Field(
        "wav", description="48 kHz stereo", json_schema_extra={"enum": [*MEDIA_TYPES]}
    )
    speed: Literal[1] = Field(1, description="use extra_params.bpm for the tempo")
    seed: Seed = None
    max_new_tokens: Annotated[
        int | None, BeforeValidator(partial(check_integer, "max_new_tokens", low=1, high=MAX_FRAMES))
    ] = Field(None, description=f"the most frames of music, 25 to a second, up to {MAX_FRAMES}")
    stream: bool = Field(False, description="send wav or pcm while the song is being made")
    stream_format: Literal["audio", "sse"] | None = Field(
        None, description="audio is the same as stream; sse sends events"
    )
    # The schema is inlined, since the OpenAPI document gets this model's schema alone.
    extra_params: Annotated[ExtraParams, WithJsonSchema(ExtraParams.model_json_schema())] = Field(
        default_factory=ExtraParams
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: object) -> dict[str, Any]:
        body = without_nulls(values, "the request")
        for name in ("ref_audio", "ref_text"):
            if name in body:
                raise RequestError(
                    f"{name} is not supported: YuE2 takes no reference; describe the sound in instructions"
                )
        check_keys("the request", body, cls.model_fields)
        for name, meaning in (("input", "lyrics"), ("instructions", "style")):
            if not isinstance(body.get(name), str):
                raise RequestError(f"{name} must be given as a string: it is the song's {meaning}")
        return body

    @field_validator("voice", mode="before")
    @classmethod
    def _check_voice(cls, voice: object) -> str:
        if not isinstance(voice, str) or voice.strip().lower() not in ("", "default"):
            raise RequestError(f"voice must be 'default', not {voice!r:.60}; describe the voice in instructions")
        return "default"

    @field_validator("speed", mode="before")
    @classmethod
    def _check_speed(cls, speed: object) -> int:
        if speed != 1:
            raise RequestError("speed must be 1; set the tempo with extra_params.bpm")
        return 1

    @model_validator(mode="after")
    def _check_stream(self) -> Self:
        if self.streams and self.stream_format != "sse" and self.response_format in COMPRESSED:
            raise RequestError(f"a stream's response_format must be wav or pcm, not {self.response_format}")
        return self

    @property
    def streams(self) -> bool:
        return self.stream or self.stream_format is not None

    def request(self, defaults: Mapping[str, Any]) -> Request:
        fields = {"cot": "off", **self.extra_params.given(), "style": self.instructions, "seed": self.seed}
        # OpenAI's clients always send an input, so an instrumental's is empty.
        if self.input.strip() or not fields.get("instrumental"):
            fields["lyrics"] = self.input
        if self.max_new_tokens is not None:
            sampling = without_nulls(fields.get("semantic_sampling", {}), "semantic_sampling")
            if "max_tokens" in sampling or "audio_duration" in fields:
                raise RequestError("give only one of max_new_tokens, semantic_sampling.max_tokens and audio_duration")
            fields["semantic_sampling"] = sampling | {"max_tokens": self.max_new_tokens}
        return make_request(fields, defaults=defaults)
