"""Waiting for the first of the initial peers to answer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from collabopt.errors import NetworkError
from collabopt.net.sockets import Unreachable
from collabopt.net.tasks import Tasks
from collabopt.net.transport import WRONG_PEER, short_cause
from collabopt.protocol.contact import Contact

log = logging.getLogger(__name__)

_RETRY_PAUSE = 0.5
_FIRST_NOTICE, _NOTICE_PERIOD = 3.0, 10.0


async def first_to_answer(
    contacts: Sequence[Contact], greet: Callable[[Contact], Awaitable[None]], timeout: float
) -> Contact:
    """Try all at once, again and again, and say so now and then. `NetworkError` gives each one's cause."""
    failures = dict.fromkeys(contacts, ConnectionError("no reply yet"))

    async def keep_trying(contact: Contact) -> Contact | None:
        while True:
            try:
                await greet(contact)
            except ConnectionError as error:
                failures[contact] = error
                if str(error) == WRONG_PEER:
                    return None  # Waiting cannot mend that.
                await asyncio.sleep(_RETRY_PAUSE)
            else:
                return contact

    async def show_the_wait() -> None:
        await asyncio.sleep(_FIRST_NOTICE)
        while True:
            log.warning(
                "Waiting for an initial peer, for up to %.0f s in all:\n%s", timeout, _listed(failures)
            )
            await asyncio.sleep(_NOTICE_PERIOD)

    tasks = Tasks()
    tasks.spawn(show_the_wait())
    try:
        async with asyncio.timeout(timeout):
            for attempt in asyncio.as_completed([tasks.spawn(keep_trying(contact)) for contact in contacts]):
                if (contact := await attempt) is not None:
                    return contact
    except TimeoutError:
        pass
    finally:
        await tasks.cancel()
    raise NetworkError(
        f"None of the initial peers could be reached:\n{_listed(failures)}\n"
        "Check that one of them is running, and that this is the address it printed. "
        "If it is only slow to start, raise startup_timeout."
    )


def _listed(failures: dict[Contact, ConnectionError]) -> str:
    lines = []
    for contact, error in failures.items():
        causes = error.causes if isinstance(error, Unreachable) else {}
        for address in contact.addresses:
            lines.append(f"  {address}/p2p/{contact.id}: {causes.get(address) or short_cause(error)}")
    return "\n".join(lines)
