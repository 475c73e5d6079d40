"""The `agentr` command: logging, signals, and failures as one message and an exit status."""

import asyncio
import atexit
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

import click

from agentr.cli import method, reporting
from agentr.cli.checking import check_command
from agentr.cli.diagnosing import diagnose_command
from agentr.cli.exporting import export_command
from agentr.cli.importing import import_command
from agentr.cli.options import emit, harmless, keep_stdout
from agentr.cli.playing import play_command
from agentr.concurrency import rarer_collections
from agentr.errors import AgentRError
from agentr.masking import forget_secrets, masked
from agentr.training.distributed.launch import launched

INTERRUPTED = 130
_TRAINING = ("train", "self-train", "compare", "rl")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        message = harmless(masked(record.getMessage()))
        if record.levelno >= logging.WARNING:
            message = f"Warning: {message}"
        tqdm.write(message, file=sys.stderr)


def _terminate(number: int, frame: Any) -> None:
    """Treat SIGTERM as Ctrl-C, so that engines and environments are closed."""
    interrupt = signal.getsignal(signal.SIGINT)
    if not callable(interrupt):
        interrupt = signal.default_int_handler
    interrupt(number, frame)


def _close_results() -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        os.dup2(2, 1)


@contextlib.contextmanager
def _results_only() -> Iterator[TextIO]:
    """Keep standard output for results. What an environment or a child process prints goes to standard error."""
    results: TextIO = sys.stdout
    with contextlib.ExitStack() as stack:
        if sys.stdout is sys.__stdout__:
            results = stack.enter_context(os.fdopen(os.dup(1), "w", encoding=results.encoding, errors="replace"))
            os.dup2(2, 1)
            # Registered last, so it runs before whatever an environment has left to print at exit.
            stack.callback(atexit.register, _close_results)
            stack.callback(os.dup2, results.fileno(), 1)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield results


class _Commands(click.Group):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        context.meta["agentr.trains"] = bool(args) and args[0] in _TRAINING
        return super().parse_args(context, args)

    def invoke(self, context: click.Context) -> Any:
        log, handler = logging.getLogger("agentr"), _Handler()
        log.addHandler(handler)
        context.call_on_close(forget_secrets)
        log.setLevel(logging.INFO)
        log.propagate = False
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, _terminate)
        # By default OpenMP's workers spin for so long that one busy neighbour slows a CPU run many times over.
        if "OMP_WAIT_POLICY" not in os.environ:
            os.environ.setdefault("GOMP_SPINCOUNT", "20000")
        try:
            if {"--help", "-h"} & set(context.args):
                return super().invoke(context)
            trains = context.meta["agentr.trains"]
            if not trains:  # there, garbage may hold tensors
                context.with_resource(rarer_collections())
            with _results_only() as results, launched(trains):
                keep_stdout(context, results)
                return self._invoke_with_partial_result(context)
        except AgentRError as error:
            message, status = f"Error: {error}", error.exit_status
        except click.UsageError as error:
            message, status = f"Error: {error.format_message()}", 2
        except (KeyboardInterrupt, asyncio.CancelledError):
            message, status = "Interrupted. Run the same command to carry on.", INTERRUPTED
        except BrokenPipeError:
            raise
        except OSError as error:
            message, status = f"Error: {error}. Fix that, and run the same command to carry on.", 1
        finally:
            log.removeHandler(handler)
            log.propagate = True
        click.echo(harmless(masked(message)), err=True)
        raise click.exceptions.Exit(status)

    def _invoke_with_partial_result(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except AgentRError as error:
            if error.result is not None and context.meta.get("agentr.json"):
                emit(error.result, True, "")
            raise

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    commands=[
        diagnose_command,
        *method.COMMANDS,
        *reporting.COMMANDS,
        play_command,
        check_command,
        export_command,
        import_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="agent-r")
def main() -> None:
    """Teach LLM agents to recover from their own mistakes. Start with: agentr self-train --iters 2"""
