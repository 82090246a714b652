"""The entry point of the `rpgrad` command.

Each subcommand is a module of this package with `configure_parser(parser)` and `run_command(arguments)`.
It imports the library only inside functions or under `TYPE_CHECKING`, so that `--help` loads no numerical library.
"""

import argparse
import contextlib
import gc
import importlib
import io
import json
import logging
import signal
import sys
from collections.abc import Generator, Sequence
from typing import Any, NoReturn

import rpgrad
from rpgrad.errors import Error, InputError
from rpgrad.fingerprint.redaction import find_secrets, remove_secrets
from rpgrad.runs.terminal_text import escape_line, escape_lines

COMMANDS = {
    "train": "train a policy and evaluate it",
    "resume": "continue a stored run",
    "evaluate": "estimate the value of a run's policy",
    "compare": "estimate the difference in value between two policies",
    "tune": "tune the parameters of a rule",
    "certify": "estimate how far a run's policy is from stationary",
    "audit": "measure the bias that common approximations add to the gradient and the value",
    "report": "write an HTML report on one or more runs",
    "export": "write a run's policy as ONNX",
    "solve": "compute the exact optimum of a table",
    "sweep": "train a grid of settings and seeds",
    "reproduce": "rerun the paper's experiments",
    "check": "check an env for contract violations",
    "envs": "list the built-in envs",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv`, and return the exit code."""
    owns_process, argv = argv is None, sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape the characters that the locale cannot encode, as stderr does
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _create_parser(argv[0] if argv else None).parse_args(argv)
    try:
        if owns_process:
            _import_library(argv[0])
        with contextlib.redirect_stdout(sys.stderr), _sanitise_log_records(arguments):  # stdout holds only the result
            output = arguments.run_command(arguments)
        print(json.dumps(output.data) if arguments.json else escape_lines(output.text))
    except (Error, OSError, MemoryError) as error:
        print(f"rpgrad: {_sanitise_message(str(error) or type(error).__name__, arguments)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except SystemExit as error:
        if error.code == 128 + signal.SIGTERM:
            raise
        message = f"The env or the rule called sys.exit({error.code!r}) before the command had finished."
        print(f"rpgrad: {_sanitise_message(message, arguments)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("rpgrad: interrupted", file=sys.stderr)
        return 130
    return output.exit_code


def _import_library(command: str) -> None:
    """Import the function behind `command`, and exclude the imported objects from garbage collection.

    Collecting them on exit takes a fifth as long as importing JAX. The user's objects are created later, so they are
    still finalised.
    """
    getattr(rpgrad, command, None)
    gc.freeze()


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escape_line(message))


def _sanitise_message(message: str, arguments: argparse.Namespace) -> str:
    """Return `message`, which may quote the user's text, without control characters and the secrets in `env_args`."""
    env_args = [dict(getattr(arguments, "env_args", ())), getattr(arguments, "file_env_args", None)]
    return escape_lines(remove_secrets(message, find_secrets(env_args)), indent="  ")


@contextlib.contextmanager
def _sanitise_log_records(arguments: argparse.Namespace) -> Generator[None]:
    create_record = logging.getLogRecordFactory()

    def create_sanitised_record(*record_arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = create_record(*record_arguments, **keywords)
        if str(record.name).partition(".")[0] == "rpgrad":
            record.msg, record.args = _sanitise_message(record.getMessage(), arguments), ()
        return record

    logging.setLogRecordFactory(create_sanitised_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(create_record)


def _create_parser(selected_command: str | None) -> argparse.ArgumentParser:
    """Return a parser that lists every subcommand. Only the module of `selected_command` is imported."""
    parser = _ArgumentParser(prog="rpgrad", description="Policies for decisions that never end.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == selected_command:
            module = importlib.import_module(f"rpgrad.cli.{name}")
            module.configure_parser(subparser)
            subparser.add_argument("--json", action="store_true", help="print one JSON object")
            subparser.set_defaults(run_command=module.run_command)
    return parser
