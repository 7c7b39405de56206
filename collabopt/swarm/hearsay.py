"""What a coordinator believes of a contributor's reports."""

from typing import TypeVar

from collabopt.protocol.messages import Done, Failed, Progress, Ready
from collabopt.protocol.records import Record
from collabopt.swarm.link import Link

R = TypeVar("R", bound=Record)

LONGEST_CLAIMED_BATCH = 20.0
"""Seconds. The grace of a call follows the batch times, and a contributor's is only its word."""


def credible(report: R, link: Link) -> R:
    """A contributor's report, without the parts that would steer others."""
    if link.trusted:
        return report
    match report:
        case Progress(batch_seconds=seconds) if seconds > LONGEST_CLAIMED_BATCH:
            return _with(report, batch_seconds=LONGEST_CLAIMED_BATCH)
        case Ready():
            return _with(report, hyperparameters=())
        case Done():
            return _with(report, rates={}, evidence={})
        case Failed():
            return _with(report, culprit=None, bad_input=False, cause="it could not finish its part")
    return report


def _with(report: R, **fields: object) -> R:
    return report.model_copy(update=fields)
