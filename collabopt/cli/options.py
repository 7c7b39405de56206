"""Flags that several commands share, and the ways in which hivemind's users write them."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

_ADDRESS_LISTS = {"--initial-peers", "--host-maddrs", "--announce-maddrs"}


def dashed(flag: str) -> str:
    """Makes `--initial_peers` the same flag as `--initial-peers`."""
    return flag.replace("_", "-")


class Command(TyperCommand):
    """A command whose address flags take any number of values, as in `--initial-peers A B`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rewritten: list[str] = []
        open_list = None
        for word in args:
            if word.startswith("-"):
                open_list = word if dashed(word) in _ADDRESS_LISTS else None
            if open_list is None:
                rewritten.append(word)
            elif word != open_list:
                rewritten.append(f"{open_list}={word}")
        return super().parse_args(ctx, rewritten)
