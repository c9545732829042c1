"""Opens a MusicXML file, plain or compressed, within limits, and compresses one. No link in it is fetched."""

import io
import json
import zipfile
import zlib
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from ...common.files import decode_text
from ..music import ScoreError, check_count

# A long song for a band has about 2 MiB and 60,000 elements.
MAX_XML_BYTES = 32 * 2**20
MAX_ELEMENTS = 1_000_000
CONTAINER = "META-INF/container.xml"
ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OverflowError, RuntimeError, ValueError)
DAMAGED = "it is a damaged or encrypted archive ({!s:.120})"


def parse_xml(data: bytes) -> Element:
    encoding = json.detect_encoding(data)
    tags = data.count(b"<") - data.count(b"</")  # In a wider encoding, end tags are counted too.
    check_count(tags if encoding.startswith("utf-8") else tags / 2, MAX_ELEMENTS, "XML elements")

    def check_doctype(name: str, system: str | None, public: str | None, has_declarations: int) -> None:
        if has_declarations:
            raise expat.ExpatError("it declares XML entities or types of its own, which MusicXML does not need")

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = check_doctype
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    # An editor that saves in another encoding leaves the declaration as it was, so a byte-order mark wins.
    source = data if encoding == "utf-8" else decode_text(data, "the MusicXML file")
    try:
        parser.Parse(source.lstrip(), True)
    except (expat.ExpatError, LookupError, ValueError) as error:  # The last two are for an unknown encoding.
        raise ScoreError(f"it is not readable XML ({error!s:.120})") from None
    return builder.close()


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    entry = archive.getinfo(name)
    if entry.file_size > MAX_XML_BYTES:
        raise ScoreError(f"its XML is larger than the limit of {MAX_XML_BYTES // 2**20} MiB")
    # Python unpacks the other methods without regard to the size asked for.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ScoreError("it is not compressed with Deflate, as .mxl files are")
    try:
        return archive.open(entry).read(MAX_XML_BYTES + 1)
    except ARCHIVE_ERRORS as error:
        raise ScoreError(DAMAGED.format(error)) from None


def unpack(data: bytes) -> bytes:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except ARCHIVE_ERRORS as error:
        raise ScoreError(DAMAGED.format(error)) from None
    names = archive.namelist()
    scores = [name for name in names if name.lower().endswith((".xml", ".musicxml"))]
    scores = [name for name in scores if not name.upper().startswith(("__MACOSX/", "META-INF/"))]
    # The container is read only when there is a choice, since many are not well-formed or misspell the name.
    if len(scores) != 1 and CONTAINER in names:
        listed = parse_xml(_read_member(archive, CONTAINER)).iter("rootfile")
        scores = [entry.get("full-path", "") for entry in listed][:1]
    if len(scores) != 1 or scores[0] not in names:
        raise ScoreError("the archive does not hold one MusicXML score")
    return _read_member(archive, scores[0])


def open_musicxml(data: bytes) -> Element:
    root = parse_xml(unpack(data) if data.startswith(b"PK") else data)
    if root.tag not in ("score-partwise", "score-timewise"):
        raise ScoreError(f"it is XML, but not a MusicXML score: it begins with {root.tag!r:.40}")
    return root


def compress(musicxml: bytes) -> bytes:
    """A MusicXML document as an .mxl archive."""
    container = '<container><rootfiles><rootfile full-path="score.musicxml"/></rootfiles></container>'
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("mimetype"), "application/vnd.recordare.musicxml")
        archive.writestr(zipfile.ZipInfo(CONTAINER), container, zipfile.ZIP_DEFLATED)
        archive.writestr(zipfile.ZipInfo("score.musicxml"), musicxml, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
