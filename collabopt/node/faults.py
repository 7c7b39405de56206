"""A node's own errors, and one rank's error in a form that the others can raise."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce

from collabopt.errors import CollaboptError


class NodeError(CollaboptError):
    """A rank has died or fallen out of step with the others, so the node cannot go on."""


class LeaderOnlyError(CollaboptError, AttributeError):
    """A follower was asked for something that only the node's leader has."""


def pack_error(error: BaseException) -> bytes:
    kinds = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__]
    plain = all(argument is None or type(argument) in (bool, int, float, str) for argument in error.args)
    return json.dumps([kinds, error.args if plain else [], str(error)]).encode()


def unpack_error(packed: bytes) -> BaseException:
    """The same message, under the same class or else the nearest of its bases that this process has."""
    kinds, arguments, message = json.loads(packed)
    for kind in _loaded(kinds):
        for given in (arguments, [message]):
            with suppress(Exception):
                if str(error := kind(*given)) == message:
                    return error
        with suppress(Exception):  # its constructor takes something other than its message
            if str(error := kind.__new__(kind, message)) == message:
                return error
    return BaseException(message)


def _loaded(kinds: list[tuple[str, str]]) -> Iterator[type[BaseException]]:
    for module, name in kinds:
        kind = reduce(lambda home, part: getattr(home, part, None), name.split("."), sys.modules.get(module))
        if isinstance(kind, type) and issubclass(kind, BaseException):
            yield kind
