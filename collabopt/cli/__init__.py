"""The `collabopt` command.

Each command imports torch and hivemind inside its function, so that `--help` waits for neither.
"""

import sys
from typing import Annotated

import typer

from collabopt._util.text import plain
from collabopt.cli.bootstrap import bootstrap
from collabopt.cli.console import log_to_stderr
from collabopt.cli.create import create
from collabopt.cli.demo import demo
from collabopt.cli.doctor import doctor
from collabopt.cli.export import export
from collabopt.cli.invite import invite
from collabopt.cli.join import join
from collabopt.cli.options import AddressCommand, Command, PastedCommand, dashed
from collabopt.cli.pausing import pause, resume
from collabopt.cli.rollback import rollback
from collabopt.cli.watching import dashboard, status
from collabopt.errors import CollaboptError
from collabopt.net.platforms import allow_many_streams

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Loading rich would triple the time that `--help` takes.
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": dashed},
)
app.command(cls=Command)(demo)
app.command(cls=Command)(create)
app.command(cls=Command)(invite)
app.command(cls=PastedCommand)(join)
app.command(cls=Command)(pause)
app.command(cls=Command)(resume)
app.command(cls=PastedCommand)(status)
app.command(cls=PastedCommand)(dashboard)
app.command(cls=PastedCommand)(export)
app.command(cls=Command)(rollback)
app.command(cls=Command)(bootstrap)
app.command(cls=AddressCommand)(doctor)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"collabopt {version('collabopt')}")
        raise typer.Exit


@app.callback()
def _collabopt(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train one PyTorch model together over the internet, with no master server."""


def main() -> None:
    log_to_stderr()
    if sys.platform != "win32":
        allow_many_streams()
    try:
        app(prog_name="collabopt")
    except CollaboptError as error:
        raise SystemExit(plain(f"Error: {error}")) from None
