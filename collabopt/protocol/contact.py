"""How one peer tells others where to find it."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

PeerId = Annotated[str, Field(min_length=1, max_length=128, pattern=r"^[0-9A-Za-z_-]+$")]


class Contact(BaseModel):
    """A peer and the addresses it may be dialled at. An outbound-only peer has none."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    id: PeerId
    addresses: Annotated[
        tuple[Annotated[str, Field(max_length=512)], ...], Field(fail_fast=True, max_length=16)
    ] = ()
