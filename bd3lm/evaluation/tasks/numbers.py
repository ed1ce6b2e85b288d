"""Reads the number that a text gives as its answer, for `rl.reward=number`."""

import re
from decimal import Decimal

# A minus is a sign only where it does not follow a word or a number.
_NUMBER = re.compile(
    r"(?:(?<![A-Za-z\d)])-[$€£]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
    r"(?:[eE][-+]?\d{1,3}\b)?"
)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
# What stands before or after digits that are only a part of a value: a fraction, a time, a power or a root.
_BEFORE_PART = re.compile(r"(?:[\w})]\s*/\s*|\d:|[\^_√]\s*[{(]?|\\sqrt\s*\{?|\}\s*\{|\\[dt]?frac\s*\{?)$")
_AFTER_PART = re.compile(r"\s*(?:\\pi|π|\\sqrt|√|\^(?!\s*\{?\\circ)|[²³¼½¾]|(?:thousand|[mb]illion)\b)")
_SPREADSHEET = re.compile(r"\(\$?[\d.,]+\)|\$?[\d.,]+-|#DIV/0!")  # Accountants' negatives, and an error.


def _plain(text: str) -> str:
    """Replace LaTeX's and typesetters' minus, dollar sign and comma by the plain ones."""
    text = re.sub("[\u2212\u2013]", "-", text).replace("\\$", "$")
    return re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)\s*(?=\d{3}(?!\d))", ",", text)


def _last_value(text: str) -> Decimal | None:
    if not (found := list(_NUMBER.finditer(text))):
        return None
    last = found[-1]
    before = text[max(last.start() - 20, 0) : last.start()]
    is_digit_group = re.search(r"\d[^\S\n]$", before) and re.match(r"\d{3}(?!\d)", last[0])
    if is_digit_group or _BEFORE_PART.search(before) or _AFTER_PART.match(text, last.end()):
        return None
    return Decimal(re.sub("[,$€£]", "", last[0]))


def _only_value(text: str) -> Decimal | None:
    return _last_value(text) if len(_NUMBER.findall(text)) == 1 else None


def last_number(completion: str) -> Decimal | None:
    """Return the number in the last `\\boxed{}`, or else the last one.

    None if that is part of a larger value.
    """
    text = _plain(completion)
    return _only_value(boxes[-1]) if (boxes := _BOX.findall(text)) else _last_value(text)


def target_number(response: str) -> Decimal:
    """Return the number in a response's boxes, after its `####`, or else its only one.

    Anything else is refused.
    """
    text = _plain(response).strip()
    answers = _BOX.findall(text) or [text.rpartition("####")[2]]
    values = {_only_value(answer) for answer in answers}
    has_variable = any(
        re.search(r"\d[A-Za-z]\b|\b[A-Za-z]\s*[-+*]\s*\d|\d\s*[-+*]\s*[A-Za-z]\b", x) for x in answers
    )
    if len(values) > 1 or (value := values.pop()) is None or has_variable or _SPREADSHEET.fullmatch(text):
        raise ValueError(
            f"the response {response[-40:]!r} is not one number. Write it as -1234.5, end it in #### and the "
            "number, or use rl.reward=math."
        )
    return value
