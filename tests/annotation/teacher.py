"""Pairs whose instruction holds its own rubric, and a teacher that grades them exactly."""

import random
import re

from latentgrm.data.task import PROPERTIES, criteria_met

_FIELDS = re.compile(r"\nRubric:\n(.*)\n\nResponse A:\n(.*)\n\nResponse B:\n(.*)\n\nYour reply:\n", re.DOTALL)


def preferences(count):
    """Rows of `id`, `prompt`, `chosen` and `rejected`, each with an instruction of its own."""
    rng, rows = random.Random(0), []
    for number in range(count):
        (color, other), size = rng.sample(PROPERTIES["color"], 2), rng.choice(PROPERTIES["size"])
        texts = (
            f"For room {number}, suggest a {color} {size} lamp.",
            f"It is {color}.",
            f"It is {other}, {size}.",
        )
        rows.append({"id": f"{number:03}", **dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))})
    return rows


def is_rubric_request(prompt):
    return prompt.startswith("Write a rubric")


def teach(prompt, winner=None):
    if is_rubric_request(prompt):
        color, size = prompt.split()[-3:-1]
        return f"1. The color must be {color}. [Hard Rule]\n2. The size must be {size}. [Principle]"
    if not (fields := _FIELDS.search(prompt)):
        return "OK"
    rubric, *responses = fields.groups()
    met = [criteria_met(rubric, response) for response in responses]
    winner = winner or "AB"[met[1] > met[0]]
    lines = [
        "--- Compliance Check ---",
        "Identified Gatekeeper Criterion: The color.",
        "",
        "--- Analysis ---",
    ]
    for side, states in zip("AB", met, strict=True):
        lines.append(f"**Response {side}:**")
        for number, state in enumerate(states, 1):
            reason = "It says so. Met." if state else "It does not say so. Not Met."
            lines.append(f"- Criterion {number}: Justification: {reason}")
        lines.append("")
    ending = [f"Justification: Response {winner} keeps the hard rule.", f"Winner: Response {winner}"]
    return "\n".join([*lines, "--- Final Judgment ---", *ending])


def contradict(prompt):
    return teach(prompt, "BA"[teach(prompt).endswith("B")])
