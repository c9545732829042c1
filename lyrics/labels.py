"""The names of a song's sections, which its lyrics and its score share."""

LABELS = (
    *("intro", "verse", "pre-chorus", "chorus", "bridge", "interlude", "outro", "instrumental"),
    *("silence", "post-chorus", "pre-outro", "fade-out", "solo", "rap", "loop", "theme", "variation"),
    *("development", "preshot", "irregular", "intro and verse", "verse and pre-chorus", "pre-chorus and chorus"),
)
LABEL_WORDS = {
    **{label.replace("-", "").replace(" ", ""): label for label in LABELS},
    **{"introduction": "intro", "refrain": "chorus", "hook": "chorus", "middle": "bridge", "middleeight": "bridge"},
    **{"coda": "outro", "ending": "outro", "break": "interlude", "strophe": "verse", "couplet": "verse"},
    **{"主歌": "verse", "副歌": "chorus", "前奏": "intro", "间奏": "interlude", "尾奏": "outro", "桥段": "bridge"},
}
