"""A row in OpenRubrics' columns or one of TRL's preference formats, checked and typed."""

import hashlib
import re
from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from latentgrm.data.conversation import (
    Turn,
    instruction_text,
    is_conversation,
    plain_text,
    read_turns,
    render_turns,
    response_text,
)
from latentgrm.data.labels import Label, TieError, parse_label, split_verdict
from latentgrm.protocol import InputError, Pair, Side

COLUMNS = (
    "instruction",
    "prompt",
    "rubric",
    "rubrics",
    "response_a",
    "response_b",
    "chosen",
    "rejected",
    "winner",
    "judge",
)
"""The columns that have a meaning here. Any other is the user's own, and passes through."""

_NAME = re.compile(r"[\w.@/:+-]*[\w]", re.ASCII)
_ASSISTANT_MARK = "\n\nAssistant:"


@dataclass(frozen=True)
class Record:
    """A pair to learn from: its winner and, if there is one, the written evaluation without its verdict."""

    pair: Pair
    winner: Side
    trace: str | None = None

    def to_row(self) -> dict[str, Any]:
        """The record in OpenRubrics' columns, as `parse_record` reads it."""
        judge = self.trace and f"{self.trace}\nWinner: Response {self.winner}"
        return {**asdict(self.pair), "judge": judge, "winner": self.winner}


def parse_pair(row: Mapping[str, Any] | Pair) -> Pair:
    """The texts to compare. Labels and traces are not read."""
    return row if isinstance(row, Pair) else _parse_sides(row)[0]


def parse_labelled(row: Mapping[str, Any]) -> tuple[Pair, Label | None]:
    """A pair with its label, if it has one: `winner`, or the side on which `chosen` was put."""
    pair, chosen = _parse_sides(row)
    if not pair.instruction.strip():
        raise InputError("the instruction is empty")
    return pair, chosen or parse_label(row.get("winner"))


def parse_record(row: Mapping[str, Any]) -> Record:
    """A pair for training. The winner is the label, the trace's verdict, or both if they agree."""
    pair, label = parse_labelled(row)
    if label == "tie":
        raise TieError("the pair is labelled as a tie")
    trace, verdict = split_verdict(plain_text(row["judge"], "judge") if _has(row, "judge") else "")
    if not verdict and _NAME.fullmatch(trace):  # Arena's data says there who voted.
        raise InputError(
            f"`judge` holds {trace!r:.40}, which is a name and no written evaluation. "
            "Leave the column out with `--columns judge=`"
        )
    if (trace or verdict) and is_preference(row):
        raise InputError(
            "a trace (`judge`) speaks of Responses A and B, which chosen and rejected do not fix. "
            "Give response_a and response_b, or leave the column out with `--columns judge=`"
        )
    if label and verdict and label != verdict:
        raise InputError(f"the label says that {label} wins, but the trace's verdict is Response {verdict}")
    if not (winner := label or verdict):
        raise InputError("no label: give `winner`, or a trace that ends in a `Winner:` line")
    return Record(pair, winner, trace or None)


def is_preference(row: Mapping[str, Any]) -> bool:
    """Whether the responses are given as `chosen` and `rejected`, and so have no sides of their own."""
    has_sides = _has(row, "response_a") or _has(row, "response_b")
    return not has_sides and ("chosen" in row or "rejected" in row)


def extra_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in COLUMNS}


def passed_through(row: Mapping[str, Any], taken: Container[str]) -> dict[str, Any]:
    """The user's own columns, for an output whose own fields are `taken`."""
    return without_clashes(extra_fields(row), taken)


def without_clashes(fields: Mapping[str, Any], taken: Container[str]) -> dict[str, Any]:
    """A field whose name is `taken` gets the prefix `input_`."""
    kept: dict[str, Any] = {}
    for name, value in fields.items():
        while name in taken or name in kept:
            name = f"input_{name}"
        kept[name] = value
    return kept


def rubric_text(rubric: Any) -> str | None:
    """A rubric as one string, or None for a blank one. The criteria of a list are numbered."""
    if isinstance(rubric, list | tuple):
        criteria = filter(None, (plain_text(item, "each criterion of a rubric").strip() for item in rubric))
        rubric = "\n".join(
            text if re.match(r"\d+[.)]\s", text) else f"{number}. {text}"
            for number, text in enumerate(criteria, 1)
        )
    return None if rubric is None or rubric != rubric else plain_text(rubric, "rubric").strip() or None


def _has(row: Mapping[str, Any], name: str) -> bool:
    value = row.get(name)
    return value is not None and not (isinstance(value, float) and value != value)


def _parse_sides(row: Mapping[str, Any]) -> tuple[Pair, Side | None]:
    """The pair and, for preference data, the side that holds `chosen`."""
    if not isinstance(row, Mapping):
        raise InputError(f"expected an object with named columns, not {row!r:.60}")
    names = ("chosen", "rejected") if is_preference(row) else ("response_a", "response_b")
    if missing := [name for name in names if not _has(row, name)]:
        raise _missing(missing, row)
    instruction, first, second = _texts(row, *names)
    rubric = rubric_text(row.get("rubric")) or rubric_text(row.get("rubrics"))
    pair = Pair(instruction, first, second, rubric)
    if names[0] == "response_a":
        return pair, None
    # The texts alone decide the order, so that neither the label nor the row's position shows in it.
    texts = [text.strip() for text in (instruction, first, second)]
    coin = hashlib.blake2b(ascii([texts[0], *sorted(texts[1:])]).encode()).digest()[0] % 2
    return (pair, "A") if coin == (texts[1] < texts[2]) else (pair.swapped(), "B")


def _texts(row: Mapping[str, Any], first: str, second: str) -> tuple[str, str, str]:
    """The instruction and both responses, with an implicit prompt taken out of the responses."""
    prompt = next((name for name in ("instruction", "prompt") if _has(row, name)), None)
    if is_conversation(row[first]) and is_conversation(row[second]):
        a, b = read_turns(row[first], first), read_turns(row[second], second)
        shared = 0
        while shared < min(len(a), len(b)) - 1 and a[shared] == b[shared]:
            shared += 1
        context = _context(row, prompt, a[:shared])
        for name, turns in ((first, a), (second, b)):
            if turns[shared].role != "Assistant":
                raise InputError(
                    f"{first} and {second} must answer the same conversation, "
                    f"but {name} goes its own way with a {turns[shared].role.lower()} message"
                )
        return context, render_turns(a[shared:], "Assistant"), render_turns(b[shared:], "Assistant")
    text_a, text_b = response_text(row[first], first), response_text(row[second], second)
    if prompt:
        return instruction_text(row[prompt], prompt), text_a, text_b
    if first != "chosen" or not (end := _implicit_prompt_end(row, text_a, text_b)):
        raise _missing(["prompt" if "prompt" in row else "instruction"], row)
    return text_a[:end].removesuffix(_ASSISTANT_MARK).strip(), text_a[end:].lstrip(), text_b[end:].lstrip()


def _context(row: Mapping[str, Any], prompt: str | None, shared: list[Turn]) -> str:
    """The conversation so far. Many datasets give the prompt and repeat it within both responses."""
    if prompt is None:
        if not shared:
            raise _missing(["instruction"], row)
        return render_turns(shared, "User")
    if not shared:
        return instruction_text(row[prompt], prompt)
    if is_conversation(row[prompt]):
        given = read_turns(row[prompt], prompt)
    else:
        given = [Turn("User", plain_text(row[prompt], prompt).strip())]
    repeated = all(turn in shared or not turn.text for turn in given)
    return render_turns(shared if repeated else given + shared, "User")


def _implicit_prompt_end(row: Mapping[str, Any], chosen: str, rejected: str) -> int:
    """Where the prompt that both texts begin with ends, or 0 if it cannot be told to be one."""
    differences = (index for index, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b)
    shared = chosen[: next(differences, len(rejected))]
    if _ASSISTANT_MARK in shared:
        return shared.rindex(_ASSISTANT_MARK) + len(_ASSISTANT_MARK)
    # Two answers often open alike. If another column may be the prompt, taking their opening would be wrong.
    if "instruction" in row or "prompt" in row:
        return 0
    for name, value in extra_fields(row).items():
        named_so = re.search("question|query|input|context|problem|task", str(name), re.IGNORECASE)
        prose = isinstance(value, str) and (" " in value.strip() or not value.isascii())
        if prose or isinstance(value, list) or (named_so and not str(name).lower().endswith("id")):
            return 0
    # Back to the last line break or sentence end, or else to a gap between words.
    for boundary in (r".*\n", r".*(?:[.?!:]\s|[。？！：])", r".*\s"):
        if (head := re.match(boundary, shared, re.DOTALL)) and head[0].strip():
            return head.end()
    return 0


def _missing(names: list[str], row: Mapping[str, Any]) -> InputError:
    if all(name in row for name in names):
        return InputError(f"missing {' and '.join(names)}: the value is null")
    return InputError(
        f"missing {' and '.join(names)}; the columns are {', '.join(map(str, row)) or 'none':.200}. "
        f"Name yours with `--columns {names[0]}=NAME`"
    )
