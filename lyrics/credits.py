"""Recognizes the lines that a site, a player or a chat model puts around lyrics: titles, credits and notices.

What no song would sing is recognized anywhere. What a song might sing, such as "Written by God", is recognized only
before the first sung line or after the last.
"""

import re


def _compile(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


ROLES = (
    r"song title|bpm|tuning|capo|strumming(?: pattern)?|writer(?:s|\(s\))|songwriters?|composers?|lyricist|producers"
    r"|(?:lyrics|music|words|written|produced|composed|arranged) by|작사|작곡|편곡"
)
# Chinese credits join these freely, as in 母带后期处理工程师, and may add the English: "编曲 Arranger".
CHINESE_JOBS = (
    "作[词詞曲]|填[词詞]|[谱譜]曲|[编編][曲写寫程辑輯]|[制製]作|[监監][制製唱棚]|混音|[缩縮]混|[录錄][音混制製]|母[带帶]|[后後]期"
    "|工程|出品|[发發]行|[统統][筹籌]|[总總][监監]|[企策][划劃]|助理|原唱|翻唱|配唱|配器|[调調][校教]|曲[绘繪]|封面|版[权權]|[专專][辑輯]"
    "|吉他|[贝貝]斯|[键鍵][盘盤]|[钢鋼]琴|弦[乐樂]|打[击擊][乐樂]|鼓手|提琴|工作室"
)
# Alone, one of these may also mark who sings a line.
CHINESE_PARTS = (
    "[和合人童][声聲音]|[演合伴主]唱|歌手|音[乐樂响響频頻]|[乐樂][队隊团團器]|[词詞曲鼓笛箫簫]|琵琶|古[筝箏]|二胡"
)
CHINESE_ROLE = (
    f"(?:{CHINESE_PARTS}|[电電木总總]|[联聯]合|[执執]行)*+(?:{CHINESE_JOBS})"
    f"(?:{CHINESE_JOBS}|{CHINESE_PARTS}|[处處]理|公司|[人师師室棚团團者/、&])*+"
)
ROLE_WORD = re.compile(
    rf"(?i){CHINESE_JOBS}|{CHINESE_PARTS}|公司|[推宣][广廣传傳]|[营營][销銷]|[鸣鳴][谢謝]|[设設][计計]|演奏"
    r"|\b(?:[os]p|isrc|pgm|pv|program\w*|produc\w+|record\w*|mix\w*|master\w*|arrange\w*|engineer\w*|studio"
    r"|guitars?|bass|drums?|piano|keyboards?|strings)\b"
)
# A line such as "Role: Name". 男, 女 and 合 mark the voices of a duet.
LABELLED = re.compile(r"(?![男女合] ?[:：])([^:：，,。！!？?\[\]]{1,50}?) ?[:：].*")
NAME_TAG = re.compile(r"(?i)\[(?:ti|ar):(.*)\]")
NAMES = r"(?:[A-ZÀ-Þ][^\s,/&]*(?:[ ,/&]+(?:and |de |van |von )?|$))+"
ANYWHERE = _compile(
    rf"(?i:\**(?:{ROLES})\** ?[:：].*|\**lyrics\** ?:\**)",
    rf"(?:{CHINESE_ROLE}|[词詞曲/、&]{{1,3}})[ /(（A-Za-z&.)）]{{0,40}}[:：].*",
    r".*未[经經].{0,12}(?:[许許]可|授[权權]).{0,6}(?:不得|禁止|[请請]勿|[严嚴]禁).*|.*(?:版[权權]所有.*必究|享有本.*著作[权權]).*",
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
    r"(?:演唱|歌手|歌名|歌曲) ?[:：].*",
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
