"""A run file under its owner's signature."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, get_args

from blake3 import blake3

from collabopt.admission import files, lines
from collabopt.admission.keys import OwnedRun, OwnerKey, is_signed
from collabopt.errors import AdmissionError, ConfigError
from collabopt.protocol.credentials import MAX_RUN_FILE_BYTES, Mode, Terms


def are_genuine(terms: Terms, run: OwnedRun) -> bool:
    statement = run.statement("terms", terms.admission, terms.file_digest, terms.issued)
    return is_signed(run.owner, statement, terms.signature)


def agree(ours: Terms, theirs: Terms) -> bool:
    """An owner who starts again signs the same file again, at a later time."""
    return (ours.admission, ours.file_digest) == (theirs.admission, theirs.file_digest)


@dataclass(frozen=True)
class Charter:
    """Checked when made, so whoever holds one holds the very bytes that the owner signed."""

    run: OwnedRun
    terms: Terms = field(repr=False)
    run_file: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if blake3(self.run_file).digest() != self.terms.file_digest or not are_genuine(self.terms, self.run):
            raise AdmissionError(
                f"This run file is not the one that the owner of run {self.run.name!r} signed."
            )

    @classmethod
    def sign(cls, key: OwnerKey, name: str, run_file: bytes, *, admission: Mode = "open") -> Self:
        if admission not in get_args(Mode):
            raise ConfigError(f"admission={admission!r} cannot work: give 'open' or 'token'.")
        if len(run_file) > MAX_RUN_FILE_BYTES:
            raise ConfigError(f"The run file has {len(run_file)} bytes, and may have {MAX_RUN_FILE_BYTES}.")
        run, digest, issued = key.run(name), blake3(run_file).digest(), time.time_ns() // 1000
        signature = key.sign(run.statement("terms", admission, digest, issued))
        terms = Terms(admission=admission, file_digest=digest, issued=issued, signature=signature)
        return cls(run, terms, run_file)

    @property
    def admission(self) -> Mode:
        return self.terms.admission

    def save(self, path: files.StrPath) -> None:
        line = lines.encode(
            "charter", [self.run.name, self.run.owner, self.terms.model_dump(), self.run_file]
        )
        files.write(Path(path).expanduser(), "signed run file", line, replace=True)

    @classmethod
    def load(cls, path: files.StrPath) -> Self:
        text = files.read(Path(path).expanduser(), "signed run file")
        with lines.decoded("charter", text, f"The file {path}") as (name, owner, terms, run_file):
            return cls(OwnedRun(name, owner), Terms.model_validate(terms), run_file)
