"""Owned runs: the owner's key, and all that is signed with it. No network and no torch."""

from collabopt.admission.charter import Charter
from collabopt.admission.gate import Gate
from collabopt.admission.invite import Invite
from collabopt.admission.keys import OwnedRun, OwnerKey
from collabopt.admission.revocations import RevocationList
from collabopt.admission.token import Token

__all__ = ["Charter", "Gate", "Invite", "OwnedRun", "OwnerKey", "RevocationList", "Token"]
