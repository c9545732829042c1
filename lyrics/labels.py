"""The names of a song's sections, which its lyrics and its score share."""

LABELS = (
    *("intro", "verse", "pre-chorus", "chorus", "bridge", "interlude", "outro", "instrumental"),
    *("silence", "post-chorus", "pre-outro", "fade-out", "solo", "rap", "loop", "theme", "variation"),
    *("development", "preshot", "irregular", "intro and verse", "verse and pre-chorus", "pre-chorus and chorus"),
)
