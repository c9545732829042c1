"""An audio player for notebooks."""

import base64
import io

from .audio import FORMATS, Floats, write_audio


def player_html(audio: Floats) -> str:
    """An `<audio>` element with the audio inside it, as MP3: a song in WAV would add 100 MB to the notebook."""
    write_audio(buffer := io.BytesIO(), audio, FORMATS[".mp3"])
    return f'<audio controls src="data:audio/mpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"></audio>'
