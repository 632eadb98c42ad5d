import json
import subprocess
import sys

import pytest

from latentgrm.cli import main
from latentgrm.cli.output import open_output, write_rows
from latentgrm.protocol import InputError


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "latentgrm", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "judge" in result.stdout and "argparse" in imported
    assert not imported & {"torch", "transformers", "numpy", "datasets", "vllm"}


def test_a_closed_pipe_is_quiet():
    command = [sys.executable, "-m", "latentgrm", "sample-data", "--count", "100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert "instruction" in json.loads(process.stdout.readline())
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_sample_data_follows_its_seed(capsys):
    outputs = []
    for seed in "112":
        assert main(["sample-data", "--count", "3", "--seed", seed]) == 0
        outputs.append(capsys.readouterr().out.splitlines())
    assert outputs[0] == outputs[1] != outputs[2] and len(outputs[0]) == 3


def test_an_old_file_is_kept_until_there_is_a_row_to_write(tmp_path):
    out = tmp_path / "new" / "out.jsonl"
    write_rows([{"old": 1}, {"old": 2}], out)
    with pytest.raises(InputError), open_output(out):
        raise InputError("bad input")
    assert out.read_text() == '{"old": 1}\n{"old": 2}\n'
    with open_output(out) as write:
        write({"text": "好"})
        assert out.read_text() == '{"text": "好"}\n'


def test_the_input_is_never_the_output(tmp_path):
    (tmp_path / "in.jsonl").write_text("mine")
    with pytest.raises(InputError, match="is the input"):
        write_rows([{}], tmp_path / "." / "in.jsonl", tmp_path / "in.jsonl")
    assert (tmp_path / "in.jsonl").read_text() == "mine"
