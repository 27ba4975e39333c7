"""Print on a console whose encoding lacks some characters."""

import codecs
import io
import sys


def _replace_unencodable(error: UnicodeError) -> tuple[str, int]:
    """Replace each character with exactly one, so that columns stay aligned."""
    assert isinstance(error, UnicodeEncodeError)
    unencodable = error.object[error.start : error.end]
    return "".join("u" if character == "µ" else "?" for character in unencodable), error.end


def configure_stdout() -> None:
    codecs.register_error("impls.replace", _replace_unencodable)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="impls.replace")
