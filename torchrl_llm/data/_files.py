"""Reads a text file, in whichever encoding it was saved."""

import codecs
import re
import warnings
from pathlib import Path

MAX_FILE_BYTES = 2**30

# UTF-32's marks come first, since one of them begins like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    (b"PK\x03\x04",): "a spreadsheet or a zip archive; save the sheet as CSV UTF-8, or unpack the archive",
    (b"\xd0\xcf\x11\xe0",): "a spreadsheet or another Office file; save the sheet as CSV UTF-8",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "a compressed file; unpack it first",
    (b"%PDF-",): "a PDF document, not a text file",
    (b"version https://git-lfs",): "a Git LFS pointer; fetch the file with `git lfs pull`",
}

_ACCENTED = "À-ÖØ-öø-ÿŒœŠšŽžŸ"
_LETTER = f"[A-Za-z{_ACCENTED}]"
_INNER_SYMBOL = "[\x80-\x9f¡-©¬¯-³¶\xb8¹¼-¿†‡\u02c6‰ƒ\u201a\u201e\u02dc]"
# What text in another code page looks like when it is read as Windows-1252.
_GARBLED = (
    "\ufffd"  # a byte that Windows-1252 lacks
    f"|[{_ACCENTED}]{{3}}|(?<!{_LETTER})[{_ACCENTED}]{{2}}(?!{_LETTER})"  # Cyrillic, Greek, Arabic
    "|[^\x00-\x7f\xa0]{5}|[¡-¿ƒ][¡-ª¬-±¶-¹¿ƒ]|ƒ[^ (]"  # two-byte code pages
    f"|{_LETTER}{{2}}{_INNER_SYMBOL}{_LETTER}|{_LETTER}{_INNER_SYMBOL}{_LETTER}{{2}}"  # Polish, DOS
    "|[a-z][À-ÖØ-ÞŒŠŽŸ]"  # Mac Roman
)
# The accents of one word come from one language. Icelandic is left out: Turkish reads as its letters.
_ALPHABETS = ("àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíóúüñ", "áàâãçéêíóôõú", "àèéìíòóùúïç", "åäæöøé", "šžáéíú")
_UTF8_CHARACTER = rb"[\xc2-\xde][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}"


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark and with its line ends as they are."""
    content = _read_bytes(path)
    for signatures, kind in _NOT_TEXT.items():
        if content.startswith(signatures):
            raise ValueError(f"{path}: this is {kind}")
    marked = next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    encoding = marked or _wide_encoding(content)
    if encoding is None and b"\0" in content:
        raise _nul_error(path, content[: content.index(b"\0")].decode("latin-1"))
    try:
        text = content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        before = content[: error.start].decode(error.encoding, "replace")
        fault = f"{path}, line {line_at(before, len(before))}: the text is not valid {error.encoding.upper()}"
        if encoding is not None:
            raise ValueError(f"{fault}; save the file as UTF-8") from None
        text = content.decode("cp1252", "replace")
        if re.search(_UTF8_CHARACTER, content) or not _is_western(text):
            raise ValueError(f"{fault}, and its encoding cannot be told; save the file as UTF-8") from None
        warnings.warn(f"{fault}, so it is read as Windows-1252; save it as UTF-8 to be sure", stacklevel=2)
    if "\0" in text:
        raise _nul_error(path, text[: text.index("\0")])
    return text.lstrip("\ufeff")


def line_at(text: str, end: int, start: int = 0, start_line: int = 1) -> int:
    """The line of the position `end`, given that of `start`."""
    ends = text.count("\n", start, end) + text.count("\r", start, end) - text.count("\r\n", start, end)
    return start_line + ends


def _read_bytes(path: Path) -> bytes:
    size, chunks = path.stat().st_size, []
    with path.open("rb") as file:
        # A pipe has no size to ask for, so what arrives is counted as well.
        while size <= MAX_FILE_BYTES and (chunk := file.read(2**20)):
            chunks.append(chunk)
            size = max(size, (len(chunks) - 1) * 2**20 + len(chunk))
    if size > MAX_FILE_BYTES:
        raise ValueError(f"{path}: a text file may have {MAX_FILE_BYTES:,} bytes at most; use Parquet")
    return b"".join(chunks)


def _wide_encoding(content: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark. Column names and keys give runs of ASCII only in the right one."""
    head = content[:65536]
    if b"\0" not in head:
        return None
    ascii_found = {
        name: sum(map(len, re.findall(r"[\t\n\r -~]{3,}", head.decode(name, "replace"))))
        for name in _MARKS.values()
    }
    best = max(ascii_found, key=ascii_found.__getitem__)
    return best if ascii_found[best] and best != "utf-8" else None


def _is_western(text: str) -> bool:
    if re.search(_GARBLED, text):
        return False
    words = {word.lower() for word in re.findall(f"{_LETTER}+", text) if not word.isascii()}
    accents = ({letter for letter in word if not letter.isascii()} for word in words)
    return all(any(used.issubset(alphabet) for alphabet in _ALPHABETS) for used in accents)


def _nul_error(path: Path, before: str) -> ValueError:
    return ValueError(
        f"{path}, line {line_at(before, len(before))}: a NUL character, so this is a binary or damaged "
        "file; save it as UTF-8 text"
    )
