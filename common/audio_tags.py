"""Puts tags into an encoded MP3, WAV, FLAC or Ogg file, and leaves its audio as it is.

No library does this for us: libsndfile has no tag for lyrics, FFmpeg cannot write ID3's and moves the ends of an Ogg
file that it copies, and mutagen and its like are under the GPL.
"""

import base64
import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

from .errors import RequestError, blame_input

ID3_FRAMES = {
    "title": b"TIT2",
    "artist": b"TPE1",
    "album": b"TALB",
    "track": b"TRCK",
    "comment": b"COMM",
    "lyrics": b"USLT",
}
FLAC_COMMENTS, FLAC_PICTURE, FLAC_LAST_BLOCK, FLAC_STREAM_INFO_END = 4, 6, 0x80, 42
FRONT_COVER = 3  # Among the kinds of picture of ID3 and FLAC.
# "OggS", version, flags, position, serial number, page number, checksum, number of segments.
OGG_HEADER = struct.Struct("<4sBBqIIIB")
REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


@dataclass(frozen=True)
class Tags:
    """The text fields have the names that FFmpeg gives them."""

    title: str | None = None
    artist: str | None = None
    album: str | None = None
    comment: str | None = None
    lyrics: str | None = None
    track: int | None = None
    cover_art: bytes | None = None  # A JPEG or PNG file.

    def as_dict(self) -> dict[str, str]:
        """The fields that have text, without NUL, at which every format would cut it."""
        texts = {name: str(value) for name, value in asdict(self).items() if value and name != "cover_art"}
        return {name: clean for name, text in texts.items() if (clean := text.replace("\0", ""))}


class Picture(NamedTuple):
    media_type: str
    width: int
    height: int
    bits: int  # Of one pixel.


def describe_picture(data: bytes, name: object = "the cover art") -> Picture:
    """Raises unless `data` is a whole JPEG or PNG file, the two kinds that every format of tags can hold."""
    from PIL import Image

    with blame_input(f"{name} cannot be read"):
        try:
            with Image.open(io.BytesIO(data), formats=("JPEG", "PNG")) as image:
                media_type = "image/png" if image.format == "PNG" else "image/jpeg"
                picture = Picture(media_type, *image.size, 8 * len(image.getbands()))
                image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
                image.load()
        except OSError:
            raise RequestError("it is no JPEG or PNG file, or it is cut off") from None
    return picture


def _flac_picture(data: bytes) -> bytes:
    """A picture as FLAC and Ogg hold it, with an empty description and no count of colours."""
    media_type, width, height, bits = describe_picture(data)
    opening = struct.pack(">II", FRONT_COVER, len(media_type)) + media_type.encode()
    return opening + struct.pack(">6I", 0, width, height, bits, 0, len(data)) + data


def _utf16(text: str) -> bytes:
    return f"\ufeff{text}\0".encode("utf-16-le")


def _id3(tags: Tags) -> bytes:
    """A tag of version 2.3, which more players read than 2.4."""
    frames = b""
    for name, text in tags.as_dict().items():
        # These two frames have a language and a description before their text.
        opening = b"und" + _utf16("") if name in ("comment", "lyrics") else b""
        body = b"\x01" + opening + _utf16(text)
        frames += ID3_FRAMES[name] + len(body).to_bytes(4, "big") + b"\0\0" + body
    if tags.cover_art is not None:
        body = b"\0%b\0%c\0%b" % (describe_picture(tags.cover_art).media_type.encode(), FRONT_COVER, tags.cover_art)
        frames += b"APIC" + len(body).to_bytes(4, "big") + b"\0\0" + body
    size = bytes(len(frames) >> shift & 0x7F for shift in (21, 14, 7, 0))  # Seven bits to a byte.
    return b"ID3\x03\0\0" + size + frames


def mp3_with_tags(data: bytes, tags: Tags) -> bytes:
    return _id3(tags) + data


def wav_with_tags(data: bytes, tags: Tags) -> bytes:
    """Adds an ID3 chunk at the end, and its length to the file's."""
    tag = _id3(tags)
    chunk = b"id3 " + len(tag).to_bytes(4, "little") + tag + bytes(len(tag) % 2)
    return b"".join((b"RIFF", (len(data) + len(chunk) - 8).to_bytes(4, "little"), memoryview(data)[8:], chunk))


def _vorbis_comments(texts: dict[str, str]) -> bytes:
    """The tags of FLAC and of Ogg: the writer's name, and a list of NAME=text."""
    comments = [f"{'TRACKNUMBER' if name == 'track' else name.upper()}={text}".encode() for name, text in texts.items()]
    writer, *counted = (struct.pack("<I", len(text)) + text for text in (b"yue2-hf", *comments))
    return writer + struct.pack("<I", len(counted)) + b"".join(counted)


def flac_with_tags(data: bytes, tags: Tags) -> bytes:
    """Keeps the first metadata block, which describes the stream, and replaces the others with the tags."""
    end, is_last = len(b"fLaC"), False
    while not is_last:
        is_last = bool(data[end] & FLAC_LAST_BLOCK)
        end += 4 + int.from_bytes(data[end + 1 : end + 4], "big")
    blocks = [] if tags.cover_art is None else [(FLAC_PICTURE, _flac_picture(tags.cover_art))]
    blocks.append((FLAC_LAST_BLOCK | FLAC_COMMENTS, _vorbis_comments(tags.as_dict())))
    written = (bytes([kind]) + len(body).to_bytes(3, "big") + body for kind, body in blocks)
    return b"".join((b"fLaC\0", data[5:FLAC_STREAM_INFO_END], *written, memoryview(data)[end:]))


class OggPage(NamedTuple):
    flags: int
    position: int  # In samples; -1 if no packet ends on the page.
    sizes: bytes  # Of its segments. A packet ends with a segment of less than 255 bytes.
    body: bytes

    def encode(self, serial: int, number: int) -> bytes:
        page = bytearray(OGG_HEADER.pack(b"OggS", 0, self.flags, self.position, serial, number, 0, len(self.sizes)))
        page += self.sizes + self.body
        # Ogg's checksum is zlib's with every bit in the opposite order, and without its inversions.
        checksum = zlib.crc32(page.translate(REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
        page[22:26] = checksum.to_bytes(4, "big").translate(REVERSED_BITS)
        return bytes(page)


def _ogg_pages(data: bytes) -> Iterator[OggPage]:
    end = 0
    while end < len(data):
        _, _, flags, position, _, _, _, count = OGG_HEADER.unpack_from(data, end)
        start = end + OGG_HEADER.size + count
        sizes = data[start - count : start]
        end = start + sum(sizes)
        yield OggPage(flags, position, sizes, data[start:end])


def _ogg_header_pages(packet: bytes) -> Iterator[OggPage]:
    sizes = bytes([255] * (len(packet) // 255) + [len(packet) % 255])
    for first in range(0, len(sizes), 255):
        own, is_continued = sizes[first : first + 255], first > 0
        yield OggPage(int(is_continued), -1 if own[-1] == 255 else 0, own, packet[255 * first : 255 * (first + 255)])


def ogg_with_tags(data: bytes, tags: Tags) -> bytes:
    """libsndfile's second page holds two packets: the comments, which are replaced, and the decoder's setup."""
    first, second, *audio = _ogg_pages(data)
    count = 1 + next(index for index, size in enumerate(second.sizes) if size < 255)
    setup = second._replace(sizes=second.sizes[count:], body=second.body[sum(second.sizes[:count]) :])
    return _join_pages(data, [first, *_ogg_header_pages(b"\x03vorbis" + _ogg_comments(tags) + b"\x01"), setup, *audio])


def opus_with_tags(data: bytes, tags: Tags) -> bytes:
    """Here the second page holds the comments alone."""
    first, _, *audio = _ogg_pages(data)
    return _join_pages(data, [first, *_ogg_header_pages(b"OpusTags" + _ogg_comments(tags)), *audio])


def _ogg_comments(tags: Tags) -> bytes:
    texts = tags.as_dict()
    if tags.cover_art is not None:
        texts["metadata_block_picture"] = base64.b64encode(_flac_picture(tags.cover_art)).decode()
    return _vorbis_comments(texts)


def _join_pages(data: bytes, pages: list[OggPage]) -> bytes:
    """As pages of the stream `data`, numbered anew."""
    serial = OGG_HEADER.unpack_from(data)[4]
    return b"".join(page.encode(serial, number) for number, page in enumerate(pages))


TAG_WRITERS = {
    "flac": flac_with_tags,
    "mp3": mp3_with_tags,
    "ogg": ogg_with_tags,
    "opus": opus_with_tags,
    "wav": wav_with_tags,
    "wav24": wav_with_tags,
}
