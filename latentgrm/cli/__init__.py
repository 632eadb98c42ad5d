"""The `latentgrm` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from latentgrm.data.writing import NO_ROOM
from latentgrm.errors import InputError

COMMANDS = {
    "annotate": "Have a teacher write rubrics and evaluations for your pairs.",
    "train": "Train a judge through every stage of a recipe.",
    "judge": "Say which response of each pair is better.",
    "grade": "Score each response by its rubric, criterion by criterion.",
    "explain": "Judge pairs or grade responses, and turn each thought back into prose.",
    "probe": "Follow a verdict along its thought, under edits to the rubric.",
    "revise": "Measure how well a judge's feedback helps a model to mend responses.",
    "evaluate": "Score a judge on benchmarks or on your labelled pairs.",
    "bench": "Time a judge beside explicit, one-token and scalar baselines.",
    "serve": "Serve a judge over HTTP, on vLLM.",
    "select": "Choose the best of each row's candidates, by consensus or with a judge.",
    "self-improve": "Train a model on preferences among its own samples.",
    "sample-data": "Write records of the generated task.",
    "chunk": "Cut traces into the chunks that training compresses.",
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # At exit, a last collection would walk all of torch's objects for a second.
        atexit.register(gc.freeze)
    parser = argparse.ArgumentParser(prog="latentgrm", description="LLM judges that reason in latent space.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        module = import_module(f"latentgrm.cli.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run, command=command)
    args, unknown = parser.parse_known_args(argv)
    # A command that hands flags on says so with `parser.set_defaults(passed_on=[])`.
    if "passed_on" in args:
        args.passed_on = unknown
    elif unknown:
        args.command.error(f"unrecognized arguments: {' '.join(unknown)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON Lines is UTF-8 in any locale.
    try:
        args.run(args)
    except InputError as error:
        print(f"latentgrm: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        _close_output()  # As after `| head`.
        return 128 + signal.SIGPIPE
    except (ConnectionError, FloatingPointError) as error:
        print(f"latentgrm: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        place = error.filename or "the output, or a temporary file in TMPDIR"
        print(f"latentgrm: cannot write {place}: {error.strerror}. Make room and run again", file=sys.stderr)
        if argv is None:
            _close_output()
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _close_output() -> None:
    """Python flushes standard output once more as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
