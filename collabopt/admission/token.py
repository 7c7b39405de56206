"""A right to take part in a run: a private key of its own, which the owner has certified."""

import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from math import ceil
from typing import Self, get_args

from collabopt.admission import lines
from collabopt.admission.keys import KEY_BYTES, OwnedRun, OwnerKey, is_signed, public_half, sign
from collabopt.errors import ConfigError
from collabopt.protocol.credentials import NEVER, Grant, Proof, Role
from collabopt.protocol.records import MAX_MEMBERS


def is_granted(grant: Grant, run: OwnedRun) -> bool:
    statement = run.statement("grant", grant.key, grant.role, grant.expires, grant.seats)
    return is_signed(run.owner, statement, grant.signature)


def is_held_by(proof: Proof, run: OwnedRun, peer_id: str) -> bool:
    return is_signed(proof.grant.key, run.statement("holder", peer_id), proof.signature)


@dataclass(frozen=True, repr=False)
class Token:
    """Only `reveal` gives the secret. It is not in `str` or `repr`, and never goes on the wire."""

    run: OwnedRun
    grant: Grant
    secret: bytes

    @classmethod
    def issue(
        cls, key: OwnerKey, name: str, *, lifetime: float, role: Role = "contributor", seats: int = 1
    ) -> Self:
        """A token for `lifetime` seconds, which `seats` peers may use at once."""
        if role not in get_args(Role):
            raise ConfigError(f"role={role!r} cannot work: give 'contributor' or 'trusted'.")
        if not lifetime > 0:
            raise ConfigError(f"A token's lifetime must be positive, and is {lifetime} seconds.")
        if type(seats) is not int or not 1 <= seats <= MAX_MEMBERS:
            raise ConfigError(f"seats={seats!r} cannot work: give a number from 1 to {MAX_MEMBERS}.")
        run, secret = key.run(name), secrets.token_bytes(KEY_BYTES)
        public, expires = public_half(secret), ceil(min(time.time() + lifetime, NEVER))
        signature = key.sign(run.statement("grant", public, role, expires, seats))
        return cls(
            run, Grant(key=public, role=role, expires=expires, seats=seats, signature=signature), secret
        )

    @classmethod
    def parse(cls, text: str) -> Self:
        with lines.decoded("token", text, "The token") as (name, owner, secret, role, expires, seats, signed):
            grant = Grant(key=public_half(secret), role=role, expires=expires, seats=seats, signature=signed)
            token = cls(OwnedRun(name, owner), grant, secret)
        if not is_granted(grant, token.run):
            raise ConfigError("The token has been altered since it was signed. Ask the owner for a new one.")
        return token

    def reveal(self) -> str:
        """The line to give to its holder."""
        run, grant = self.run, self.grant
        fields = [run.name, run.owner, self.secret, grant.role, grant.expires, grant.seats, grant.signature]
        return lines.encode("token", fields)

    @property
    def id(self) -> str:
        """Names the token in logs and revocations. It is no secret."""
        return self.grant.id.hex()

    @property
    def role(self) -> Role:
        return self.grant.role

    @property
    def expires(self) -> datetime:
        return datetime.fromtimestamp(self.grant.expires, UTC)

    def proof(self, peer_id: str) -> Proof:
        return Proof(grant=self.grant, signature=sign(self.secret, self.run.statement("holder", peer_id)))

    def __repr__(self) -> str:
        return f"<Token {self.id}: {self.role} in run {self.run.name!r}>"
