"""Engraves music with Verovio, as one SVG."""

import re
from dataclasses import replace
from importlib.resources import files
from xml.etree.ElementTree import tostring

from ...common.extras import require
from ..music import Music, ScoreError
from .musicxml_writer import build_musicxml

# Ten times a long song.
MAX_ENGRAVED_BARS = 2_500
MAX_ENGRAVED_NOTES = 40_000
OPTIONS = {
    **{"pageHeight": 6000, "adjustPageHeight": True, "scale": 45, "spacingSystem": 8},
    **{"header": "none", "footer": "none", "smuflTextFont": "none", "svgFormatRaw": True, "xmlIdChecksum": True},
}
# Verovio sets these in a music font, which few viewers of SVG can load. Any text font has the plain signs.
SIGNS = {
    **{"\ueca5": "♩", "\ue1d5": "♩", "\uea64": "♭", "\ue260": "♭", "\uea65": "♮", "\ue261": "♮"},
    **{"\uea66": "♯", "\ue262": "♯", "\uea67": "♯♯", "\ue263": "♯♯", "\ue264": "♭♭", "𝄪": "♯♯", "𝄫": "♭♭"},
}
MUSIC_TEXT = re.compile(r'<tspan font-family="Leipzig" font-size="(\d+)px"[^>]*>([^<]*)')


def _use_text_font(match: re.Match[str]) -> str:
    # The music font draws its signs small, and is set larger to make up for it.
    return f'<tspan font-size="{int(match[1]) * 9 // 16}px">{match[2]}'


def engrave(music: Music, page_width: int = 2100) -> bytes:
    if len(music.bars) > MAX_ENGRAVED_BARS or len(music.vocal) + len(music.ins) > MAX_ENGRAVED_NOTES:
        raise ScoreError(f"at most {MAX_ENGRAVED_BARS:,} bars and {MAX_ENGRAVED_NOTES:,} notes can be engraved")
    verovio = require("verovio", "score")
    # Verovio ignores a key change inside a bar, so it waits for the barline and accidentals serve until then.
    tree = build_musicxml(replace(music, bars=tuple(replace(bar, key_changes=()) for bar in music.bars)))
    for harmony in tree.iter("harmony"):  # Verovio would print the hidden degrees after the chord's name.
        harmony[:] = [child for child in harmony if child.tag != "degree"]
    source = tostring(tree, encoding="unicode")
    # Its log goes straight to standard error, and the level cannot be read: the default is put back.
    verovio.enableLog(verovio.LOG_OFF)
    try:
        toolkit = verovio.toolkit(False)
        toolkit.setResourcePath(str(files(verovio) / "data"))  # The default is known only to the importing thread.
        toolkit.setOptions({**OPTIONS, "pageWidth": page_width})
        if not toolkit.loadData(source):
            raise ScoreError("Verovio could not engrave this score")
        pages = [toolkit.renderToSVG(number + 1) for number in range(toolkit.getPageCount())]
    finally:
        verovio.enableLog(verovio.LOG_WARNING)
    width, height, stacked = 0, 0, []
    for page in pages:
        size = re.search(r'<svg width="(\d+)px" height="(\d+)px"', page)
        if size is None:
            raise ScoreError("Verovio could not engrave this score")
        plain = MUSIC_TEXT.sub(_use_text_font, page).translate(str.maketrans(SIGNS))
        stacked.append(f'<g transform="translate(0 {height})">{plain}</g>')
        width, height = int(size[1]), height + int(size[2])
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(stacked)}</svg>\n'
    ).encode()
