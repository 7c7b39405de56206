"""Checks on codec settings. They arrive in names sent by other peers, so each has bounds."""

from collabopt.errors import ConfigError


def require_between(setting: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ConfigError(f"{setting} is {value!r}. Give a whole number from {low} to {high}.")
