"""A generated judging task whose criteria can be checked exactly, in OpenRubrics' columns.

A rubric asks for three properties of an object. The hard rule decides if only one response keeps it;
otherwise the response that meets more principles wins. Both responses name the same number of properties
and either side wins as often, so neither length nor position gives the answer away.
"""

import random
import re
from collections.abc import Iterator
from typing import Any

from latentgrm.protocol import Pair

PROPERTIES = {
    "color": ("red", "blue", "green", "white"),
    "size": ("tiny", "small", "large", "huge"),
    "shape": ("round", "square", "oval", "flat"),
    "material": ("wooden", "metal", "glass", "plastic"),
    "style": ("modern", "rustic", "classic", "plain"),
}
TEMPLATE = "{instruction}\nRubric:\n{rubric}\nResponse A:\n{response_a}\nResponse B:\n{response_b}"
"""A prompt short enough for a tiny model."""

_OBJECTS = (
    "lamp",
    "table",
    "clock",
    "vase",
    "mirror",
    "tray",
    "bowl",
    "box",
    "stool",
    "shelf",
    "frame",
    "pot",
)
_PLACES = ("kitchen", "hall", "attic", "garden", "office", "porch", "cellar", "studio", "library", "garage")
_VERBS = ("Suggest", "Describe", "Choose", "Recommend", "Propose")
_TAGS = ("[Hard Rule]", "[Principle]", "[Principle]")
_REQUIREMENT = re.compile(r"(?:The|Its) (\w+) must be (\w+)")
_PROPERTY_OF = {value: name for name, values in PROPERTIES.items() for value in values}

Requirements = list[tuple[str, str]]
Description = dict[str, str]


def generate_records(count: int, seed: int) -> Iterator[dict[str, str]]:
    """Labelled records with traces. `difficulty` is easy (the hard rule decides), medium or hard."""
    rng = random.Random(seed)
    for _ in range(count):
        requirements = [(name, rng.choice(PROPERTIES[name])) for name in rng.sample(list(PROPERTIES), 3)]
        while True:
            a, b = _describe(requirements, rng), _describe(requirements, rng)
            score_a, score_b = _score(requirements, a), _score(requirements, b)
            if score_a != score_b:
                break
        winner = "A" if score_a > score_b else "B"
        by_hard_rule = score_a[0] != score_b[0]
        yield {
            "instruction": f"{rng.choice(_VERBS)} a {rng.choice(_OBJECTS)} for the {rng.choice(_PLACES)}.",
            "rubric": _write_rubric(requirements),
            "response_a": write_response(a),
            "response_b": write_response(b),
            "judge": _trace(requirements, a, b, winner, by_hard_rule),
            "winner": winner,
            "difficulty": "easy"
            if by_hard_rule
            else "medium"
            if abs(score_a[1] - score_b[1]) > 1
            else "hard",
        }


def criteria_met(rubric: str, response: str) -> list[bool]:
    """The exact checker. A response that names two values of a property does not meet its criterion."""
    words = set(re.findall(r"\w+", response))
    requirements = _REQUIREMENT.findall(rubric)
    return [words.intersection(PROPERTIES[name]) == {required} for name, required in requirements]


def probe_columns(pair: Pair) -> dict[str, Any]:
    """What `latentgrm probe` reads, from the checker alone. Empty for a pair that is not of this task.

    The edit takes the first criterion that only the winner meets, and asks for the loser's value. The
    neutral rubric asks for values that neither response has. Every text keeps its number of tokens.
    """
    requirements: Requirements = _REQUIREMENT.findall(pair.rubric or "")
    a, b = _read_response(pair.response_a), _read_response(pair.response_b)
    known = sum(value in PROPERTIES.get(name, ()) for name, value in requirements)
    if not (a and b and known == len(requirements) == len(_TAGS)):
        return {}
    score_a, score_b = _score(requirements, a), _score(requirements, b)
    if pair.rubric != _write_rubric(requirements) or score_a == score_b:
        return {}
    winner, loser = (a, b) if score_a > score_b else (b, a)
    number, name = next(
        (number, name)
        for number, (name, required) in enumerate(requirements, 1)
        if winner[name] == required != loser[name]
    )
    unmet = [
        (name, next(value for value in PROPERTIES[name] if value not in (required, a[name], b[name])))
        for name, required in requirements
    ]
    return {
        "criterion": number,
        "paraphrase": f"Its {name} must be {winner[name]}.",
        "edit": f"The {name} must be {loser[name]}.",
        "favours": "A" if loser is a else "B",
        "neutral_rubric": _write_rubric(unmet),
    }


def _write_rubric(requirements: Requirements) -> str:
    return "\n".join(
        f"{number}. The {name} must be {value}. {tag}"
        for number, ((name, value), tag) in enumerate(zip(requirements, _TAGS, strict=True), 1)
    )


def _read_response(response: str) -> Description | None:
    """The inverse of `write_response`, for a response that names every property."""
    description = {_PROPERTY_OF[word]: word for word in re.findall(r"\w+", response) if word in _PROPERTY_OF}
    is_whole = len(description) == len(PROPERTIES) and write_response(description) == response
    return description if is_whole else None


def _describe(requirements: Requirements, rng: random.Random) -> Description:
    description = {
        name: rng.choice(PROPERTIES[name]) for name in rng.sample(list(PROPERTIES), len(PROPERTIES))
    }
    for name, required in requirements:
        others = [value for value in PROPERTIES[name] if value != required]
        description[name] = required if rng.random() < 0.5 else rng.choice(others)
    return description


def _score(requirements: Requirements, description: Description) -> tuple[bool, int]:
    hard_rule, *principles = (description[name] == required for name, required in requirements)
    return hard_rule, sum(principles)


def write_response(description: Description) -> str:
    *first, last = description.values()
    return f"It is {', '.join(first)} and {last}."


def _analysis(side: str, requirements: Requirements, description: Description) -> str:
    lines = [f"**Response {side}:**"]
    for number, ((name, required), tag) in enumerate(zip(requirements, _TAGS, strict=True), 1):
        state = "Met" if description[name] == required else "Not Met"
        lines.append(
            f"- Criterion {number} {tag}: Justification: Its {name} is {description[name]}. "
            f"It must be {required} ({state})"
        )
    return "\n".join(lines)


def _trace(
    requirements: Requirements, a: Description, b: Description, winner: str, by_hard_rule: bool
) -> str:
    # Equally long: chunks are budgeted over the whole trace, so a longer ending would move earlier cuts,
    # which a tiny judge cannot foresee.
    reason = "wins on the hard rule" if by_hard_rule else "wins on the two principles"
    return (
        "--- Compliance Check ---\n"
        f"Identified Gatekeeper Criterion: The {requirements[0][0]} must be {requirements[0][1]}.\n\n"
        "--- Analysis ---\n"
        f"{_analysis('A', requirements, a)}\n\n{_analysis('B', requirements, b)}\n\n"
        "--- Final Judgment ---\n"
        f"Justification: Response {winner} {reason}.\n"
        f"Winner: Response {winner}"
    )
