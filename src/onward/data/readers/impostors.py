"""Files that are not what their ending says: pointers, web pages, archives, and other binary formats."""

import re
from pathlib import Path

from onward.data.readers.opening import not_utf8, open_bytes, unreadable
from onward.errors import InputError

_START_BYTES = 2**16
_PAGE_BYTES = 2**23
_DOWNLOAD = "Download it again from the address of the raw file, and sign in first if it needs that."
_UNPACK = "Unpack it, and give the files in it."

# What a failed clone or download leaves under the name of the data, whatever the ending.
_PLACEHOLDERS = (
    (
        rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\s.*oid sha256:",
        "a Git LFS pointer, and not the data that it stands for",
        "Install Git LFS, and run `git lfs pull` in the clone.",
    ),
    (
        rb"(\.\./)*(\.git)?/annex/objects/\S+\s*\Z",
        "a git-annex pointer, and not the data that it stands for",
        "Run `git annex get` or `datalad get` in the clone.",
    ),
    (
        rb"(\w+: [^\n]*\n)*outs:\s+- (md5|hash|etag|path): .*path: ",
        "a DVC pointer, and not the data that it stands for",
        "Run `dvc pull`.",
    ),
    (
        rb"(<\?xml[^>]*>\s*)?<Error>\s*<Code>.*</Error>\s*\Z"
        rb"|((40[0-4]|429|50[0-4]):? )?(Not Found|Forbidden|Unauthorized|Too Many Requests|Bad Gateway)\s*\Z"
        rb"|((Entry|Repository|Revision) not found|Invalid username or password\.)\s*\Z"
        rb"|(Found|Temporary Redirect|Moved Permanently)\. Redirecting to \S+\s*\Z"
        rb"|Access to (dataset|model) \S+ is restricted[^\n]*\s*\Z",
        "a server's reply to a download that failed, and not data",
        _DOWNLOAD,
    ),
)
_BINARY_FORMATS = (
    (rb"\x1f\x8b", "compressed with gzip", "Add .gz to its name, or unpack it."),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", "Add .zst to its name, or unpack it."),
    (rb"BZh\d1AY&SY", "compressed with bzip2", "Unpack it."),
    (rb"\xfd7zXZ", "compressed with xz", "Unpack it."),
    (rb"PK\x03\x04", "a zip archive or an Office file", "Unpack it, or export it as CSV or text."),
    (rb"7z\xbc\xaf|Rar!\x1a", "an archive", _UNPACK),
    (rb".{257}ustar(\x00|  \x00)", "a tar archive", _UNPACK),
    (rb"PAR1\x15", "a Parquet file", "Give it the ending .parquet."),
    (rb"ARROW1\x00|\xff\xff\xff\xff", "an Arrow file", "Give it the ending .arrow."),
    (rb"%PDF-\d\.\d[\r\n ]", "a PDF document", "Export its text."),
    (rb"\{\\rtf1", "a rich text (RTF) document", "Save it as plain text."),
    (rb"\xd0\xcf\x11\xe0", "an Office file", "Export it as CSV or text."),
)
_PAGE_START = re.compile(rb"(<\?xml[^>]*>\s*)?(<!--[^>]*-->\s*)*<(!doctype html|html[\s>])", re.IGNORECASE)
_PAGE_END = re.compile(rb"</html>", re.IGNORECASE)
_COMMENT = re.compile(rb"<!--[^>]*-->")


def check_is_not_placeholder(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES).removeprefix(b"\xef\xbb\xbf").lstrip()
            is_page = bool(_PAGE_START.match(start)) and _is_one_page(start + file.read(_PAGE_BYTES))
    except OSError as error:
        raise unreadable(path, error) from None
    if is_page:
        raise InputError(
            f"{path} is an HTML page, as a download that failed leaves, and not what its ending says.",
            f"{_DOWNLOAD} To learn HTML, put each page in the text field of a .jsonl file.",
        )
    # A longer file that starts like one of these only quotes it.
    if len(start) <= 1024:
        for pattern, what, remedy in _PLACEHOLDERS:
            if re.match(pattern, start, re.DOTALL):
                raise InputError(f"{path} is {what}.", remedy)


def _is_one_page(content: bytes) -> bool:
    """A corpus of code or a tutorial may start with a page too, but it goes on after that."""
    page, *rest = _PAGE_END.split(content, maxsplit=1)
    if rest:
        return not _COMMENT.sub(b"", rest[0]).strip()
    return len(page) < _PAGE_BYTES and bool(re.search(rb"</title>|</body>", page, re.IGNORECASE))


def binary_format(start: bytes) -> str | None:
    """The other format that a file with this start has, if it is a known one."""
    return next((what for pattern, what, _ in _BINARY_FORMATS if re.match(pattern, start, re.DOTALL)), None)


def check_is_text(path: Path) -> None:
    with open_bytes(path) as file:
        start = file.read(_START_BYTES)
    for pattern, what, remedy in _BINARY_FORMATS:
        if re.match(pattern, start, re.DOTALL):
            raise InputError(f"{path} is not what its ending says: it is {what}.", remedy)
    # UTF-16 and most binary files may be valid UTF-8, so only their zero bytes give them away.
    if b"\0" in start:
        raise not_utf8(path, "a zero byte")
