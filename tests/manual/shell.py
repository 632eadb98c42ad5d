"""Run a script in Bash, but its programs in this process, which has imported torch already."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

# Only these are on the script's PATH. Any other program is handed over, and so is one named by its path.
_TOOLS = ("cat", "cp", "cut", "env", "grep", "head", "ls", "mkdir", "mkfifo", "sed", "sort", "tail", "wc")
_PRELUDE = r"""
set -euo pipefail
hand_over() {
    local call=$CALLS/$BASHPID-$RANDOM
    mkdir "$call" && mkfifo "$call/done"
    printf '%s\0' "$@" > "$call/arguments"
    env -0 > "$call/environment"
    cat > "$call/stdin"
    echo "$call" >&"$REQUESTS"
    cat "$call/done"
    cat "$call/stdout" || true
}
command_not_found_handle() { hand_over "$@"; }
for program in .venv/bin/* recipes/*/*.sh; do eval "$program() { hand_over $program \"\$@\"; }"; done
set -a
"""
_OWN_VARIABLES = {"PATH", "CALLS", "REQUESTS", "PWD", "OLDPWD", "SHLVL", "_"}


def run_script(script, variables, run_program):
    """`run_program(arguments)` raises if the program fails. Returns the variables that the script leaves."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        for tool in _TOOLS:
            (folder / tool).symlink_to(shutil.which(tool))
        reading, writing = os.pipe()
        bash = subprocess.Popen(
            [shutil.which("bash"), "--norc", "-c", f'{_PRELUDE}{script}\nenv -0 > "$CALLS/environment"'],
            env=variables | {"PATH": name, "CALLS": name, "REQUESTS": str(writing)},
            stdin=subprocess.DEVNULL,
            pass_fds=[writing],
            start_new_session=True,
        )
        os.close(writing)
        try:
            with os.fdopen(reading) as requests:
                for line in requests:
                    _answer(Path(line.rstrip("\n")), run_program)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGKILL)
            raise
        finally:
            status = bash.wait()
        assert status == 0, f"the shell exited with {status}"
        return _variables(folder)


def _answer(call, run_program):
    with (
        patch.dict(os.environ, _variables(call)),
        _standard_input(call / "stdin"),
        (call / "stdout").open("w", encoding="utf-8") as output,
        redirect_stdout(output),
    ):
        run_program(_words(call / "arguments"))
    (call / "done").write_text("")


@contextmanager
def _standard_input(path):
    saved = os.dup(0)
    try:
        with path.open(encoding="utf-8") as file, patch.object(sys, "stdin", file):
            os.dup2(file.fileno(), 0)
            yield
    finally:
        os.dup2(saved, 0)
        os.close(saved)


def _words(path):
    return path.read_text(encoding="utf-8").split("\0")[:-1]


def _variables(folder):
    pairs = (entry.split("=", 1) for entry in _words(folder / "environment"))
    return {name: value for name, value in pairs if name not in _OWN_VARIABLES}
