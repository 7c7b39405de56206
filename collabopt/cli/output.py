"""Results go to stdout, and everything else to stderr."""

import json
import logging
from collections.abc import Mapping


def print_result(fields: Mapping[str, object], text: str, *, as_json: bool) -> None:
    # Flushed, since a script may be waiting on a pipe for a command that goes on running.
    print(json.dumps(fields) if as_json else text, flush=True)


def log_to_stderr() -> None:
    """Show the package's log from INFO up. Only a command may do this: a library leaves logging alone."""
    logger = logging.getLogger("collabopt")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", datefmt="%H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
