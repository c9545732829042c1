"""The songs that an empty page offers to start from: by name, a style and lyrics."""

EXAMPLES = {
    "Piano pop": (
        "English, warm piano pop, brushed drums, female vocal",
        "[Verse]\nThe harbour folds its chairs away\nThe gulls have all gone in\n"
        "I keep your ticket in my coat\nThe paper wearing thin\n\n"
        "[Chorus]\nHold the last ferry\nLeave the ramp down\nI am still running\nThrough the lights of the town",
    ),
    "Garage rock": (
        "English, fast garage rock, fuzz guitar, raspy male vocal",
        "[Verse]\nThe van won't start and the rent is due\nI've got one string and I'm tuning two\n"
        "The neighbours bang on the kitchen wall\nThat's the only drummer we've got at all\n\n"
        "[Chorus]\nTurn it up till the fuses go\nTurn it up, let the whole street know",
    ),
    "Mandarin folk": (
        "Mandarin, gentle folk ballad, acoustic guitar, soft female vocal",
        "[Verse]\n雨停在旧屋檐\n茶凉在小桌边\n你寄来的那封信\n我读了一整天\n\n[Chorus]\n慢慢走 慢慢唱\n灯还为你亮",
    ),
    "Instrumental": ("instrumental, slow late-night jazz, piano, upright bass, brushes", ""),
}
