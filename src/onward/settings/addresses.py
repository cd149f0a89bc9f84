"""Addresses in object storage."""

import re

from onward.errors import InputError

_ADDRESS = re.compile(r"(s3|gs|az):/+(.*)", re.DOTALL | re.IGNORECASE)  # pathlib turns `s3://` into `s3:/`
_PLACE = re.compile(r"\w[\w.-]*(/(?!\.\.?(/|$))[\w.=+, -]+)*")


def bucket_address(text: str) -> str | None:
    """In its one spelling, or None for a path. No message repeats the text, which may hold a secret."""
    match = _ADDRESS.fullmatch(text)
    if match is None and "://" not in text:
        return None
    if match is None or not _PLACE.fullmatch(place := match[2].rstrip("/")):
        raise InputError(
            "The address of a remote_dir is s3://, gs:// or az://, then a bucket and a path of letters, digits, "
            "spaces and . _ - = + ,",
            "Credentials and an endpoint of your own go in the environment, such as AWS_ENDPOINT_URL, never in it.",
        )
    return f"{match[1].lower()}://{place}"
