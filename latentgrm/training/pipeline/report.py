"""The table that ends a run: its judges side by side on held-out pairs, and what that says of the judge."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from statistics import fmean
from typing import Any

from latentgrm.data.graded import GradedResponse
from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.data.records import Record
from latentgrm.evaluation.controls import NO_LATENTS, NOISE_FREE, commoner_state, with_shuffled_latents
from latentgrm.evaluation.scoring import longer_credit, score, score_grades
from latentgrm.judging.judge import LatentJudge
from latentgrm.launching.tables import make_table, show
from latentgrm.rewards.ranks import rank_and_count

WHOLE, DEFAULT = "Latent, noise-free", "Latent, default"
_FEWEST_PAIRS = 20
_MOST_CAPPED = 0.25
_ROWS: dict[str, dict[str, dict[str, Any]]] = {
    "verdict_only": {"Verdict only": NOISE_FREE},
    "explicit": {"Explicit, greedy": NOISE_FREE},
    "judge": {
        WHOLE: NOISE_FREE,
        "Latent, 5 votes, one order": {"protocol": "paper", "early_stop": False},
        DEFAULT: {},
        "Latent, no latents": NO_LATENTS,
    },
}
_GRADE_ROWS: dict[str, dict[str, Any]] = {
    "Default": {},
    "Thinking in full": NOISE_FREE,
    "No latents": NO_LATENTS,
}
_CONTROL = "Latent, shuffled latents"
_FIDELITY = {
    "state_macro_f1": "State Macro-F1",
    "vector_exact": "Vector Exact",
    "same_text": "Same text",
    "rouge_l": "ROUGE-L",
    "bertscore": "BERTScore",
    "names_winner": "Names the winner",
    "follows_latents": "Follows the latents",
}


def score_judge(name: str, judge: LatentJudge, records: Sequence[Record]) -> dict[str, dict[str, Any]]:
    """The rows of the judge that the stage `name` made."""
    ways = {label: partial(judge.compare_many, **options) for label, options in _ROWS[name].items()}
    if name == "judge":
        ways[_CONTROL] = partial(with_shuffled_latents, judge)
    return {label: asdict(score(_warm(decide, records), records)) for label, decide in ways.items()}


def score_grader(judge: LatentJudge, responses: Sequence[GradedResponse]) -> dict[str, Any]:
    responses = [each for each in responses if {0, 1} & {*each.met}]
    ways = {label: partial(judge.grade_many, **options) for label, options in _GRADE_ROWS.items()}
    if not responses:
        return {"responses": 0}
    scores = {
        label: asdict(score_grades(_warm(grade, responses), responses)) for label, grade in ways.items()
    }
    return {"responses": len(responses), "scores": scores, "commoner_state": commoner_state(responses)}


def _warm(decide: Callable, items: Sequence[Record | GradedResponse]) -> Callable:
    """Scoring warms up on too few pairs to reach every process, and the others' compiling would be timed."""
    if (processes := rank_and_count()[1]) > 1:
        decide([item.pair for item in items[:processes]])
    return decide


def with_findings(
    report: dict[str, Any], records: Sequence[Record], encoder: PromptEncoder
) -> dict[str, Any]:
    """Adds what to compare the judge with; `faults`, which make it unfit for use; and `notes`."""
    labels, longer, chance = encoder.settings.labels, None, 0.5
    if labels.is_pairwise and {"A", "B"} <= set(labels.names) <= {"A", "tie", "B"}:
        shown = (record.pair if record.winner == "A" else record.pair.swapped() for record in records)
        longer = fmean(
            record.winner != "tie" and longer_credit(pair.response_a, pair.response_b)
            for record, pair in zip(records, shown, strict=True)
        )
    if encoder.settings.description:
        chance = max(Counter(record.winner for record in records).values()) / len(records)
        lengths = [len(encoder.encode_text(record.trace)) for record in records if record.trace]
        report = report | {
            "commonest_label": chance,
            "teacher_steps": fmean(lengths) if lengths else None,
            "is_pairwise": labels.is_pairwise,
        }
    faults, notes = find_faults(report["scores"], longer, chance, orders=1 + labels.is_pairwise)
    if encoder.settings.grading:
        more_faults, more_notes = find_grading_faults(report.get("grades", {"responses": 0}))
        faults, notes = faults + more_faults, notes + more_notes
    return report | {"longer_response": longer, "faults": faults, "notes": notes}


def find_faults(
    scores: dict[str, dict[str, Any]], longer: float | None, chance: float = 0.5, orders: int = 2
) -> tuple[list[str], list[str]]:
    """The judge beats what lies below its 95% interval."""
    default, whole = scores[DEFAULT], scores[WHOLE]
    if default["pairs"] < _FEWEST_PAIRS:
        return [], [f"{default['pairs']} held-out pairs are too few to tell whether the judge works."]
    faults, notes, (low, _) = [], [], default["interval"]
    result = f"it scores {default['accuracy']:.1%}, and may be as low as {low:.1%}"
    if low <= chance:
        faults.append(f"The judge is no better than chance: {result}.")
    elif longer and low <= longer:
        faults.append(f"The judge is no better than picking the longer response ({longer:.1%}): {result}.")
    if (capped := whole["cap_hits"] / (orders * whole["pairs"])) > _MOST_CAPPED:
        faults.append(f"The judge does not stop thinking: {capped:.0%} of its rollouts reach the step cap.")
    rivals = {
        "Verdict only": "A verdict-only judge did as well ({:.1%}), with no traces and no thinking.",
        "Latent, no latents": "The judge does as well without latents ({:.1%}): here, thinking adds nothing.",
    }
    for label, note in rivals.items():
        if label in scores and scores[label]["accuracy"] >= whole["interval"][0]:
            notes.append(note.format(scores[label]["accuracy"]))
    return faults, notes


def find_grading_faults(grades: dict[str, Any]) -> tuple[list[str], list[str]]:
    if (count := grades["responses"]) < _FEWEST_PAIRS:
        return [], [f"{count} held-out responses are too few to tell whether the judge can grade."]
    default, control = grades["scores"]["Default"], grades["commoner_state"]
    if (
        default["criteria_right"] > control["criteria_right"]
        and default["interval"][0] > control["all_right"]
    ):
        return [], []
    fault = (
        "The judge grades no better than always giving the commoner state. "
        f"Criteria right: {default['criteria_right']:.1%} against {control['criteria_right']:.1%}. "
        f"All right: as low as {default['interval'][0]:.1%} against {control['all_right']:.1%}."
    )
    return [fault], []


def print_report(report: dict[str, Any]) -> None:
    headings = ["Judge", "Accuracy", "95% interval", "Steps a rollout", "Steps a pair", "Pairs a second"]
    rows = [
        [
            label,
            f"{row['accuracy']:.1%}",
            _interval(row),
            f"{row['steps_per_rollout']:.1f}",
            f"{row['steps_per_pair']:.1f}",
            "" if label == _CONTROL else f"{row['pairs_per_second']:,.2f}".removesuffix(".00"),
        ]
        for label, row in report["scores"].items()
    ]
    if steps := report.get("teacher_steps"):  # Its verdicts are the labels, so it has no accuracy.
        rows.append(["The teacher's traces", "", "", f"{steps:.1f}", f"{steps:.1f}"])
    guesses = {"The commonest label": "commonest_label", "The longer response": "longer_response"}
    rows += [[label, f"{report[key]:.1%}"] for label, key in guesses.items() if report.get(key) is not None]
    judged = "pairs, both orders unless stated"
    if not report.get("is_pairwise", True):
        judged, headings = (
            "responses",
            [heading.replace("pair", "row").replace("Pair", "Row") for heading in headings],
        )
    title = f"{report['pairs']:,} {report['split']} {judged}"
    show(make_table(headings, rows, title))
    if "scores" in report.get("grades", {}):
        _print_grades(report["grades"])
    if processes := report.get("processes"):
        show(f"Speeds are those of all {processes} processes together.")
    if "fidelity" in report:
        _print_fidelity(report["fidelity"])
    show(*report["notes"], *report["faults"])


def _interval(row: dict[str, Any]) -> str:
    return "-".join(f"{100 * end:.1f}" for end in row["interval"])


def _print_grades(grades: dict[str, Any]) -> None:
    def shares(row: dict[str, Any]) -> list[str]:
        return [f"{row['criteria_right']:.1%}", f"{row['all_right']:.1%}"]

    headings = ["Grades", "Criteria right", "All right", "95% interval", "Calibration error"]
    headings += ["Steps a response", "Responses a second"]
    rows = [
        [
            label,
            *shares(row),
            _interval(row),
            f"{row['calibration_error']:.3f}",
            f"{row['steps_per_response']:.1f}",
            f"{row['responses_per_second']:,.1f}",
        ]
        for label, row in grades["scores"].items()
    ]
    rows.append(["The commoner state", *shares(grades["commoner_state"])])
    show(make_table(headings, rows, f"{grades['responses']:,} {grades['split']} responses, each on its own"))


def _print_fidelity(fidelity: dict[str, Any]) -> None:
    shown = [name for name in _FIDELITY if any(row[name] is not None for row in fidelity["rows"].values())]
    rows = (
        [label, *("" if row[name] is None else f"{100 * row[name]:.1f}" for name in shown)]
        for label, row in fidelity["rows"].items()
    )
    title = f"Explanations of {fidelity['pairs']:,} {fidelity['split']} pairs, against their own traces"
    show(make_table(["The interpreter reads", *(_FIDELITY[name] for name in shown)], rows, title))
