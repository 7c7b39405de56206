"""Telling members, while a round gathers, how near the others have brought it to its target."""

from collabopt.protocol.messages import Tally
from collabopt.protocol.records import Head
from collabopt.swarm.coordinator.member_state import MemberState


def send_tallies(counted: dict[MemberState, int], head: Head, target: int, min_peers: int) -> None:
    """A member needs the others' count only to know whether its next batch ends the round.

    It rests on that word, so only trusted members' claims are passed on.
    """
    believed = {member: samples if member.trusted else 0 for member, samples in counted.items()}
    total, due = sum(believed.values()), sum(member.due for member in counted)
    for member, own in counted.items():
        assert member.progress is not None
        others = total - believed[member]
        near = others + own + member.progress.batch_samples >= target
        told = member.told_tally if member.told_tally and member.told_tally.epoch == head.epoch else None
        if near or told:
            tally = Tally(epoch=head.epoch, samples=others * near, due=due - member.due, min_peers=min_peers)
            if told is None or _tells_more(tally, told, member.samples, target):
                member.told_tally = tally
                member.link.send(tally)


def _tells_more(new: Tally, old: Tally, own_samples: int, target: int) -> bool:
    """Whether a member would act differently on `new`. Any more news would cost a message a batch a peer."""
    met = own_samples + new.samples >= target
    return (
        new.samples < old.samples
        or (new.samples > 0) != (old.samples > 0)
        or met != (own_samples + old.samples >= target)
        or (met and (new.due, new.min_peers) != (old.due, old.min_peers))
    )
