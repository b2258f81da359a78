"""The `shardpipes` command. Each subcommand is a module with `configure` and `run`."""

import argparse
import contextlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from .._util.wording import IN_COMMAND
from ..errors import PipeError, UsageError
from . import cache, convert, demo, doctor, index, info, preview, repair, verify
from .report import note, version_of

__all__ = ["main"]

_COMMANDS = (demo, convert, info, preview, verify, repair, index, cache, doctor)
_EXIT_CODES = (
    "Exit codes: 0 success, 1 bad data or a failed operation, 2 wrong arguments, 130 interrupted."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        os.environ[IN_COMMAND] = "1"
        code = _dispatch(argv)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt as error:
        _explain("interrupted.", error)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _abandon_output()
        return 128 + signal.SIGPIPE
    except (PipeError, OSError) as error:
        if os.environ.get("SHARDPIPES_TRACEBACK"):
            raise
        _explain(f"error: {_cause(error)}", error)
        _abandon_output()
        return 2 if isinstance(error, UsageError) else 1
    finally:
        del os.environ[IN_COMMAND]


def _dispatch(argv: Sequence[str] | None) -> int:
    parser = _parser()
    try:
        args = parser.parse_args(argv)
    except SystemExit as stop:  # after --help, --version or a wrong argument
        return int(stop.code or 0)
    if "run" not in args:
        parser.print_help(sys.stderr)
        return 2
    with warnings.catch_warnings():
        # Warnings about what a source leaves out are part of the report, whatever the filters say.
        warnings.filterwarnings("default", category=UserWarning)
        warnings.showwarning = lambda message, *_, **__: note(f"shardpipes: warning: {message}")
        return int(args.run(args))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "shardpipes",
        description="Convert, inspect and look after datasets. Start with `shardpipes demo`.",
        epilog=_EXIT_CODES,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {version_of('shardpipes')}"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in _COMMANDS:
        summary, _, details = (module.__doc__ or "").partition("\n\n")
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=summary[:1].lower() + summary[1:].rstrip("."),
            description=summary,
            epilog=details,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _explain(message: str, error: BaseException) -> None:
    notes = [text for text in getattr(error, "__notes__", ()) if "Traceback" not in text]
    print(f"shardpipes: {message}", *notes, sep="\n", file=sys.stderr)


def _abandon_output() -> None:
    """Silence a closed stdout, so that Python does not try again and complain at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
