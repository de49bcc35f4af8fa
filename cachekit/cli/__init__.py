"""The `cachekit` command."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from cachekit.cli import changing, checking, history, options, signing, viewing
from cachekit.cli.output import Exit
from cachekit.errors import CachekitError, SettingsError, StoreError
from cachekit.util.messages import error_text, say
from cachekit.util.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    pretty_exceptions_show_locals=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS = (
    *(viewing.ls, viewing.show, viewing.stats, viewing.explain, history.runs, history.report),
    *(changing.evict, checking.verify, changing.copy, checking.check, checking.doctor),
    signing.secret,
)
for command in COMMANDS:
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cachekit {__version__}")
        raise typer.Exit


@app.callback()
def before_any_command(
    url: options.Url = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    """See, explain and evict what torch.compile has stored through cachekit."""
    options.invocation.url = url


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        code = app(arguments, prog_name="cachekit", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has closed the pipe, as in `cachekit ls | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = Exit.OK
    except (KeyboardInterrupt, typer.Abort):
        code = Exit.INTERRUPTED
    except Exception as error:  # noqa: BLE001 - one line and no traceback, whatever it is
        code, text = _explain(error)
        say(options.without_credentials(text, arguments))
    sys.exit(int(code or 0))


def _explain(error: Exception) -> tuple[Exit, str]:
    if isinstance(error, StoreError):
        remedy = f" {error.remedy}." if error.remedy else ""
        return Exit.STORE, f"cannot use {options.invocation.location}: {error}.{remedy}"
    if isinstance(error, SettingsError):
        return Exit.USAGE, str(error)
    if isinstance(error, CachekitError):
        return Exit.FINDING, str(error)
    if hasattr(error, "format_message"):  # typer's usage errors, whose base class is private.
        return Exit.USAGE, f"{error.format_message()} See --help."
    return Exit.FINDING, error_text(error)
