"""Recognizes the lines that a site, a player or a chat model puts around lyrics: titles, credits and notices.

What no song would sing is recognized anywhere. What a song might sing, such as "Written by God", is recognized only
before the first sung line or after the last.
"""

import re


def _compile(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


ROLES = (
    r"song title|bpm|tuning|capo|strumming(?: pattern)?|writer(?:s|\(s\))|songwriters?|composers?|lyricist|producers"
    r"|(?:lyrics|music|words|written|produced|composed|arranged) by|作[词詞曲]|[编編]曲|[制製]作人|작사|작곡|편곡"
)
NAMES = r"(?:[A-ZÀ-Þ][^\s,/&]*(?:[ ,/&]+(?:and |de |van |von )?|$))+"
ANYWHERE = _compile(
    rf"(?i:\**(?:{ROLES})\** ?[:：].*|\**lyrics\** ?:\**)",
    r"(?i:[\[(](?:lyrics|music|words|written|produced|composed) by (?-i:[A-Z]).*[\])])",
    r"(?i:\[(?:ti|ar|al|au|by|re|ve|id|la|offset|length|tool):.*\])|WEBVTT.*",
    r"[0-9]*Embed|You might also like|[0-9]+ Contributors?.*",
    r"See .* Live ?Get tickets.*|Get tickets as low as \W?[0-9]+",
    r"(?i:submit corrections|thanks to .* for (?:adding|correcting) these lyrics.*)",
    r"(?i:.*(?:©|lyrics (?:licensed|provided|powered) by).*|(?:https?://|www\.)\S+)",
    r"(?i:[\[(]?capo (?:on )?(?:the )?(?:fret )?[0-9].*|no capo|standard tuning)|\{(?:\w+:.*|eo[cvb]|end_of_\w+)\}",
    r"[A-Ga-g][#b]? ?\|[-0-9|hpbrx/\\~() ]{8,}|```\w*|[-=*_~]{3,}",
)
AT_EITHER_END = _compile(
    rf"(?i:(?:lyrics|music|words|writer|producer|artist|album|source) ?[:：] ?)(?>{NAMES})",
    rf"(?i:(?:lyrics|music|words|written|produced|composed)(?: (?:and|&) \w+)? by )(?>{NAMES})",
    r"(?i:(?:.*(?:[0-9]{4}|copyright).*)?all rights reserved\.?)",
    r"(?:[词詞曲]|演唱|歌手) ?[:：].*",
)
BEFORE_THE_SONG = _compile(
    r"(?i:(?:title|artist|album|genre|style|tempo|key|difficulty) ?[:：].*)",
    r"(?i:(?:(?:sure|certainly|of course)[!,.] )?here(?:['’]s| is| are) .*\b(?:song|lyrics)\b.*:)",
)
AFTER_THE_SONG = _compile(
    r"(?i:(?:let me know if|would you like|feel free to) .*\b(?:lyrics|tweaks?|adjustments|revisions?"
    r"|any changes|another verse|adjust)\b.*[.!?])",
)
TITLE = re.compile(r"#+ .*|\*\*.*\*\*|.+ (?:Lyrics|Chords|LYRICS)(?: by .*)?|《.*》")
# Genius glues this to the song's last word.
GLUED_EMBED = re.compile(r"(?<=[^\s\d])[0-9]*Embed$")
