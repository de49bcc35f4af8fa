"""The forms in which torch writes the index of a GPU into code and text."""

import re

_BEFORE_AN_INDEX = (
    r"type='cuda', index=|\bcuda:|\b(?:_DeviceGuard|set_device|get_raw_stream)\("
    r"|\bdefault_generators\[|^\w{40,}_gpu"
)
ANY_INDEX = re.compile(rf"(?:{_BEFORE_AN_INDEX})(\d+)\b")


def moved(text: str, old: int, new: int | str) -> str:
    """Names such as `stream0` stay, since they mean nothing and another may be taken."""
    return re.sub(rf"({_BEFORE_AN_INDEX}){old}\b", rf"\g<1>{new}", text)


def without_index(text: str, index: int | None) -> str:
    return text if index is None else moved(text, index, "n")


def has_an_index(text: str) -> bool:
    """Or the beginning of one, to which code may append a number."""
    return "cuda:" in text or bool(ANY_INDEX.search(text))
