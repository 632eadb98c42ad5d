"""Seeded inputs of any size for `every_call.py`, and a server on loopback that answers at once."""

import json
import random
import re
import shutil
import threading
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import mkdtemp

from latentgrm.data.task import PROPERTIES, generate_records
from latentgrm.judging.identity import judge_identity
from latentgrm.protocol import IDENTITY_HEADER, INTERPRETER_KEY, Verdict

_WORDS = [value for values in PROPERTIES.values() for value in values]
_RESPONSES = re.compile(r"\nResponse A:\n(.*)\n\nResponse B:\n(.*)\n\nYour reply:", re.DOTALL)


@dataclass(frozen=True)
class Inputs:
    run: Path
    scratch: Path
    url: str
    seed: int
    rows: int = 1
    words: int = 0
    """Added to each response and trace."""
    criteria: int = 3
    candidates: int = 8
    latents: int = 8

    @property
    def judge(self):
        return self.run / "judge"

    @property
    def backbone(self):
        """Untrained. It is also the encoder and the policy."""
        return str(self.run / "backbone")

    def records(self):
        rng = random.Random(self.seed)
        for row in generate_records(self.rows, self.seed):
            for number in range(4, self.criteria + 1):
                name = rng.choice(list(PROPERTIES))
                row["rubric"] += f"\n{number}. The {name} must be {rng.choice(PROPERTIES[name])}. [Principle]"
            for side in ("response_a", "response_b") if self.words else ():
                row[side] += _prose(self.words, rng)
            analysis, heading, ending = row["judge"].partition("\n\n--- Final")
            yield row | {"judge": analysis + _prose(self.words, rng) + heading + ending}

    def pairs(self, *without):
        """With no trace, and each with an instruction of its own."""
        for number, row in enumerate(self.records()):
            row["instruction"] += f" {number}"
            yield {name: value for name, value in row.items() if name not in ("judge", *without)}

    def groups(self):
        rng = random.Random(self.seed)
        for row in generate_records(self.rows, self.seed):
            texts = [_prose(5 + self.words, rng).strip() for _ in range(self.candidates)]
            logprobs = [-rng.random() for _ in texts]
            yield {
                "prompt": row["instruction"],
                "rubric": row["rubric"],
                "candidates": texts,
                "logprobs": logprobs,
            }

    def new(self, name):
        return str(Path(mkdtemp(dir=self.scratch), name))

    def file(self, rows):
        with Path(path := self.new("rows.jsonl")).open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        return path


def _prose(words, rng):
    sentences = (rng.choices(_WORDS, k=5) for _ in range(words // 5))
    return "".join(f" It is {' '.join(sentence)}." for sentence in sentences)


def hashed_vectors(texts):
    """An encoder that costs next to nothing, as wide as the default one."""
    import numpy as np

    return np.array([1 + np.random.default_rng(zlib.crc32(text.encode())).random(384) for text in texts])


def by_spelling(prompt, first, second):
    """A judge that costs nothing."""
    return 0.8 if first < second else 0.2


def roomy_copy(run, folder):
    """The run's models, with room in their prompts for a long row."""
    for name in ("backbone", "explicit", "judge", "interpreter"):
        path = shutil.copytree(run / name, folder / name, copy_function=shutil.copyfile) / "config.json"
        config = json.loads(path.read_text()) | {"max_position_embeddings": 8192}
        if "latentgrm" in config:
            config["latentgrm"]["max_prompt_tokens"] = 4096
        if INTERPRETER_KEY in config:
            config[INTERPRETER_KEY]["judge"] = judge_identity(str(folder / "judge"))
        path.write_text(json.dumps(config))
    # An untrained policy would never end a sample.
    ends = {"eos_token_id": list(range(1, config["vocab_size"], 5))}
    (folder / "backbone/generation_config.json").write_text(json.dumps(ends))
    return folder


def _chat_reply(prompt):
    if prompt.startswith("Write a rubric"):
        return "1. The color must be red. [Hard Rule]\n2. The size must be tiny. [Principle]"
    if responses := _RESPONSES.search(prompt):
        winner = "A" if responses[1] < responses[2] else "B"
        marks = "".join(f"\n- Criterion {number}: Justification: It says so. Met." for number in (1, 2))
        return (
            "--- Compliance Check ---\nIdentified Gatekeeper Criterion: The color.\n\n--- Analysis ---\n"
            f"**Response A:**{marks}\n\n**Response B:**{marks}\n\n--- Final Judgment ---\n"
            f"Justification: Response {winner} keeps the hard rule.\nWinner: Response {winner}"
        )
    return "Score: 4" if prompt.startswith("Rate") else "It is red.\nVerdict: met"


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self._send({"object": "list", "data": [{"id": "mock"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "pairs" in body:
            odds = (by_spelling("", pair["response_a"], pair["response_b"]) for pair in body["pairs"])
            self._send({"verdicts": [Verdict("AB"[p_a < 0.5], p_a, 2, 18).to_dict() for p_a in odds]})
        else:
            message = {"content": _chat_reply(body["messages"][-1]["content"])}
            self._send({"choices": [{"message": message, "finish_reason": "stop"}]})

    def _send(self, value):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content := json.dumps(value).encode())))
        self.send_header(IDENTITY_HEADER, "mock-mock")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients end without closing their connections. A fault in a reply shows as the client's."""


@contextmanager
def mock_server():
    """The URL of a teacher, a reviser, a scorer and a judge's server in one."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
