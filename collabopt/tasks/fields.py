"""Types for the settings in a run file, whose values all arrive as text."""

import re
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def _whole(value: Any) -> Any:
    """`1e6` and `1_000_000` are whole numbers too."""
    if isinstance(value, str) and len(value) <= 32:
        try:
            number = Decimal(value)
        except InvalidOperation:
            return value
        if re.fullmatch(r"[1-9][0-9]{0,2}\.000", value):
            raise ValueError("write a whole number without a dot, such as 1000")
        if number.is_finite() and number.adjusted() < 20 and number == number.to_integral_value():
            return int(number)
    return value


def as_list(value: Any) -> Any:
    """One item may stand without its brackets."""
    return value if isinstance(value, list | tuple) else [value]


def as_word(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def nearest(word: str, choices: Any) -> str | None:
    near = get_close_matches(word[:64].lower(), list(choices), n=1)
    return str(near[0]) if near else None


def choice(*choices: str) -> BeforeValidator:
    """One of these words, in any letter case, and with - and _ alike."""

    def check(value: Any) -> str:
        spelt = {word.replace("-", "_"): word for word in choices}
        if (written := str(value).lower().replace("-", "_")) in spelt:
            return spelt[written]
        hint = f". Did you mean {near}?" if (near := nearest(written, choices)) else ""
        raise ValueError(f"the choices are {', '.join(choices)}{hint}")

    return BeforeValidator(check)


Natural = Annotated[int, Field(ge=0, lt=1 << 31), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1, lt=1 << 31), BeforeValidator(_whole)]
ByteCount = Annotated[int, Field(ge=1, lt=1 << 50), BeforeValidator(_whole)]
Word = Annotated[str, Field(max_length=64), BeforeValidator(as_word)]
