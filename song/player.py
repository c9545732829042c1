"""An audio player for notebooks."""

import base64

from ..common.audio import Floats, encode_audio


def player_html(audio: Floats) -> str:
    """An `<audio>` element with the audio inside it, as MP3: a song in WAV would add 100 MB to the notebook."""
    data = base64.b64encode(encode_audio(audio, "mp3")).decode()
    return f'<audio controls src="data:audio/mpeg;base64,{data}"></audio>'
