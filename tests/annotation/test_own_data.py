"""The page on one's own data, run as it is written, and real records of another make."""

import csv
import json
import re
import runpy
import shlex
from pathlib import Path

from latentgrm.cli import main
from latentgrm.data.files import read_records
from latentgrm.data.states import concluded_winner
from latentgrm.judging.loading import read_settings
from tests.annotation.teacher import preferences, teach
from tests.training.helpers import plain_chat_model

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "own-data.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_the_page_leads_from_a_csv_to_verdicts(teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs, new = blocks("csv")
    with Path("pairs.csv").open("w", newline="") as file:
        file.write(pairs)
        csv.DictWriter(file, pairs.split()[0].split(",")).writerows(preferences(3))
    Path("new.csv").write_text(new)
    for part in plain_chat_model():
        part.save_pretrained("backbone")

    script = "".join(blocks("bash")).replace("\\\n", "")
    script = script.replace("http://127.0.0.1:8000", teacher.url).replace("Qwen/Qwen3-8B", "backbone")
    assignment, *commands = script.splitlines()
    name, _, address = shlex.split(assignment)[0].partition("=")
    commands = [shlex.split(command.replace(f"${name}", address)) for command in commands]
    assert [command[:2] for command in commands] == [
        ["latentgrm", step] for step in ("annotate", "train", "evaluate", "judge")
    ]
    for command in commands:
        assert main(command[1:]) == 0, command

    assert read("runs/mine/data/left_out.jsonl") == []
    assert read_settings("runs/mine/judge").rubric_source == read("records.jsonl")[0]["rubric_source"]
    assert "accuracy" in Path("scores.json").read_text()
    for verdict, row in zip(read("verdicts.jsonl"), csv.DictReader(new.splitlines()), strict=True):
        assert (verdict["id"], verdict["rubric"]) == (row["id"], teach(f"Write a rubric {row['prompt']}"))
        assert verdict["winner"] == "BA"[verdict["p_a"] > 0.5]


def test_llmbar_trains_a_judge_through_every_stage(public_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder, data = ROOT / "recipes" / "llmbar", Path("runs/llmbar_data")
    runpy.run_path(str(folder / "prepare.py"))["prepare"](public_data / "llmbar", data)
    records = [record for _, record in read_records(data / "train.jsonl")]
    concluded = [(concluded_winner(record.trace), record.winner) for record in records]
    assert all(stated in (winner, None) for stated, winner in concluded)
    assert sum(stated == winner for stated, winner in concluded) > 0.9 * len(records) > 300
    assert [len(read(data / f"{name}.jsonl")) for name in ("test", "validation")] == [65, 26]

    for name, count in {"train": 24, "validation": 3, "test": 3}.items():
        lines = (data / f"{name}.jsonl").read_text().splitlines(keepends=True)
        (data / f"{name}.jsonl").write_text("".join(lines[:count]))
    assert main(["train", str(folder / "scratch.yaml"), "--trainer.max_steps=2"]) == 0
    assert read("runs/llmbar/data/left_out.jsonl") == []
    Path("pair.jsonl").write_text(lines[0])
    capsys.readouterr()
    assert main(["explain", "runs/llmbar", "pair.jsonl", "--votes=1"]) == 0
    assert {"winner", "explanation"} <= json.loads(capsys.readouterr().out).keys()
