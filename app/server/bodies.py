"""The two kinds of request body, and their schemas for the OpenAPI document."""

from typing import Any, NamedTuple

from ...common.checks import check_integer, check_keys
from ...protocol_yue2 import MUSIC
from ...song.arguments import make_request
from ...song.request import Request, request_fields, require_texts
from .formats import COMPRESSED, MEDIA_TYPES, check_format


def described(kind: str, description: str, **more: Any) -> dict[str, Any]:
    return {"type": kind, "description": description, **more}


SETTINGS = {
    "cot": described("string", "What the score holds", enum=["off", "melody", "full"]),
    "abc": described("string", "The text of a score to sing; without one, the model plans it"),
    "cfg_scale": described("number", "Guidance"),
    "num_inference_steps": described("integer", "Steps of the acoustic stage"),
    "abc_sampling": described("object", "Overrides for the score's sampling"),
    "semantic_sampling": described("object", "Overrides for the music's sampling"),
    "audio_duration": described("number", "Seconds"),
    "bpm": described("integer", "The tempo"),
    "key": described("string", "Such as 'F#m'"),
    "meter": described("string", "Such as '3/4'"),
    "instrumental": described("boolean", "No voice"),
    "abc_prefix": described("string", "The text of an opening for the score"),
}
SEED = described("integer", "Random if absent")
JOB_SCHEMA = {
    "type": "object",
    "required": ["style"],
    "properties": {"style": {"type": "string"}, "lyrics": {"type": "string"}, "seed": SEED, **SETTINGS},
    "example": {"style": "slow folk, low voice", "lyrics": "[Verse]\nThe kettle hums", "audio_duration": 30},
}
SPEECH_FIELDS = {
    "model": described("string", "Ignored: a server has one model"),
    "input": described("string", "The lyrics"),
    "instructions": described("string", "The style"),
    "voice": described("string", "The style chooses the voice", enum=["default"]),
    "response_format": described("string", "48 kHz stereo", enum=list(MEDIA_TYPES), default="wav"),
    "speed": described("number", "Use extra_params.bpm for the tempo", enum=[1]),
    "seed": SEED,
    "max_new_tokens": described("integer", "The most frames of music, 25 to a second"),
    "stream": described("boolean", "Send wav or pcm while the song is being made"),
    "stream_format": described("string", "The same as stream", enum=["audio"]),
    "extra_params": described("object", "cot is 'off' unless given", properties=SETTINGS),
}
SPEECH_SCHEMA = {
    "type": "object",
    "required": ["input", "instructions"],
    "properties": SPEECH_FIELDS,
    "example": {"input": "[Verse]\nThe kettle hums", "instructions": "slow folk, low voice"},
}


class Speech(NamedTuple):
    request: Request
    format: str
    stream: bool


def given(values: Any, where: str) -> dict[str, Any]:
    """Null stands for a field that was left out."""
    if not isinstance(values, dict):
        raise TypeError(f"{where} must be a JSON object, not {type(values).__name__}")
    return {name: value for name, value in values.items() if value is not None}


def song_fields(values: dict[str, Any], where: str) -> dict[str, Any]:
    """A request file's fields, and the number of steps, which the command line takes as a flag."""
    steps = values.pop("num_inference_steps", None)
    return request_fields(values, where, folder=None) | {"num_inference_steps": steps}


def job_request(body: Any) -> Request:
    fields = song_fields(given(body, "the request"), "the request")
    require_texts(fields, "the request")
    return make_request(fields)


def check_speech(body: dict[str, Any]) -> None:
    for name in ("ref_audio", "ref_text"):
        if name in body:
            raise ValueError(f"{name} is not supported: YuE2 takes no reference; describe the sound in instructions")
    check_keys("the request", body, SPEECH_FIELDS)
    for name, meaning in (("input", "lyrics"), ("instructions", "style")):
        if not isinstance(body.get(name), str):
            raise TypeError(f"{name} must be given as a string: it is the song's {meaning}")
    if body.get("voice", "default") != "default":
        raise ValueError(f"voice must be 'default', not {body['voice']!r:.60}; describe the voice in instructions")
    if body.get("speed", 1) != 1:
        raise ValueError("speed must be 1; set the tempo with extra_params.bpm")
    if not isinstance(body.get("stream", False), bool):
        raise TypeError(f"stream must be true or false, not {body['stream']!r:.60}")
    if body.get("stream_format", "audio") != "audio":
        raise ValueError(f"stream_format must be 'audio', not {body['stream_format']!r:.60}")


def speech_request(body: Any) -> Speech:
    check_speech(body := given(body, "the request"))
    name, stream = check_format(body.get("response_format", "wav")), body.get("stream") or "stream_format" in body
    if stream and name in COMPRESSED:
        raise ValueError(f"a stream's response_format must be wav or pcm, not {name}")
    extra = given(body.get("extra_params", {}), "extra_params")
    check_keys("extra_params", extra, SETTINGS)
    fields = song_fields({"cot": "off", **extra}, "extra_params")
    fields |= {"style": body["instructions"], "seed": body.get("seed")}
    # OpenAI's clients always send an input, so an instrumental's is empty.
    if body["input"].strip() or not fields.get("instrumental"):
        fields["lyrics"] = body["input"]
    if "max_new_tokens" in body:
        sampling = given(fields.get("semantic_sampling", {}), "semantic_sampling")
        if "max_tokens" in sampling or "audio_duration" in fields:
            raise ValueError("give only one of max_new_tokens, semantic_sampling.max_tokens and audio_duration")
        most = check_integer("max_new_tokens", body["max_new_tokens"], 1, MUSIC.defaults.max_tokens)
        fields["semantic_sampling"] = sampling | {"max_tokens": most}
    return Speech(make_request(fields), name, stream)
