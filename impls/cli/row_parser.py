"""Parse a row of logits that was typed, or pasted from NumPy, PyTorch or JAX."""

import re

DTYPES = ("float16", "float32", "float64")

_KEYWORD_ARGUMENT = r",\s*\w+=(?:<[^>]*>|[^,)]*)"
_CONSTRUCTOR = r"\b(?:[A-Za-z]\w*\.)*(?:[Tt]ensor|[Aa]rray|float\d+|int\d+)(?=\()"
_HINT = "Write 1.5 and 1010 with no comma or space inside, and use one type of separator."


def parse_row(text: str) -> tuple[list[float], str]:
    """Return the logits, and the dtype that `text` names, or else float64."""
    dtype_match = re.search(rf"dtype=(?:\w+\.)?({'|'.join(DTYPES)})\b", text)
    text = re.sub(f"{_KEYWORD_ARGUMENT}|{_CONSTRUCTOR}", "", text.replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"\(([^\s,;()\[\]]+)\)", r"\1", text)  # the parentheses of np.float32(1.0)
    text = text.strip().lstrip("[( \n").rstrip("]),; \n")
    if re.search(r"[\[\]()]", text):
        raise ValueError("show takes one row of logits")
    if "..." in text:
        raise ValueError("this row was truncated when it was printed: paste x.tolist()")
    if not text:
        raise ValueError("show needs at least one logit")
    tokens = re.split(r"(\s*[,;]\s*|\s+)", text)
    numbers, separator_types = tokens[::2], sorted(set(map(_classify_separator, tokens[1::2])))
    if len(separator_types) > 1:
        raise ValueError(
            f"mixed separators are ambiguous: {' and '.join(separator_types)}. {_HINT}"
        )
    for number in numbers[1:]:
        if re.match(r"0\d\d\b", number):
            raise ValueError(f"{number} is ambiguous: it may follow a thousands separator. {_HINT}")
    return [*map(_parse_number, numbers)], dtype_match[1] if dtype_match else "float64"


def _classify_separator(separator: str) -> str:
    if separator == ",":
        return "bare commas"
    if separator.strip():
        return "commas with spaces" if "," in separator else "semicolons"
    return "spaces" if separator.isascii() else "non-ASCII spaces"


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number" if text else "a logit is missing") from None
