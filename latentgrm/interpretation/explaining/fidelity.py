"""How well an interpreter's texts match the written evaluations, beside controls."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from latentgrm.consensus.method import Spread, here
from latentgrm.data.records import Record
from latentgrm.data.traces.conclusion import concluded_winner
from latentgrm.data.traces.states import Criterion, State, read_criteria
from latentgrm.description import labels_of
from latentgrm.evaluation.controls import unrelated_partners
from latentgrm.evaluation.overlap import rouge_l
from latentgrm.interpretation.explaining.interpreter import Interpreter
from latentgrm.interpretation.explaining.readout import prompt_of, think_through
from latentgrm.judging.judge import LatentJudge
from latentgrm.latent import Trajectory
from latentgrm.protocol import Pair

Similarity = Callable[[Sequence[str], Sequence[str]], list[float]]
Key = tuple[str, int, str | None]
"""What aligns two criteria: response, number and tag."""
States = Mapping[Key, State | None]


@dataclass(frozen=True)
class Fidelity:
    """Shares from 0 to 1, against the evaluation of the pair in the prompt. None where nothing counts."""

    state_macro_f1: float | None
    """Over the states that occur in the evaluations."""
    marked_criteria: int
    vector_exact: float | None
    """Records with every state right, among those in which every criterion has one."""
    fully_marked_records: int
    same_text: float
    rouge_l: float
    bertscore: float | None
    names_winner: float | None
    """Among the records of two responses whose label is A or B."""
    follows_latents: float | None = None
    """Where the prompt's evaluation and the latents' differ in a state, those that go the latents' way."""
    differing_criteria: int = 0


def score_texts(
    texts: Sequence[str],
    records: Sequence[Record],
    similarity: Similarity | None = None,
    behind_latents: Sequence[States] | None = None,
    spread: Spread = here,
) -> Fidelity:
    """`behind_latents` are the states of the pairs that the latents came from, if those are others.

    `spread` runs ROUGE-L and `similarity`, which take nearly all of the time.
    """
    written = list(map(_criteria, texts))
    gold = [_criteria(record.trace or "") for record in records]
    outcomes = [
        [(criterion.state, _state(ours, key)) for key, criterion in theirs.items()]
        for ours, theirs in zip(written, gold, strict=True)
    ]
    counts = Counter(outcome for record in outcomes for outcome in record if outcome[0])
    exact = [
        all(right == given for right, given in record)
        for record in outcomes
        if record and all(right for right, _ in record)
    ]
    follows = [
        _state(ours, key) == state
        for ours, theirs, states in zip(written, gold, behind_latents or (), strict=bool(behind_latents))
        for key, state in states.items()
        if state and _state(theirs, key) not in (None, state)
    ]
    reasons = [
        (ours[key].justification if key in ours else "", criterion.justification)
        for ours, theirs in zip(written, gold, strict=True)
        for key, criterion in theirs.items()
        if criterion.justification
    ]
    pairs = list(zip(texts, records, strict=True))
    has_sides = any(record.pair.response_b for record in records)
    won = [(text, record.winner) for text, record in pairs if has_sides and record.winner in ("A", "B")]
    overlaps = spread(lambda part: [rouge_l(text, record.trace or "") for text, record in part], pairs)
    alike = spread(lambda part: similarity(*zip(*part, strict=True)), reasons) if similarity else []
    return Fidelity(
        state_macro_f1=_mean([_f1(counts, state) for state in sorted({right or "" for right, _ in counts})]),
        marked_criteria=counts.total(),
        vector_exact=_mean(exact),
        fully_marked_records=len(exact),
        same_text=fmean(text.strip() == record.trace for text, record in pairs),
        rouge_l=fmean(overlaps),
        bertscore=_mean(alike),
        names_winner=_mean([concluded_winner(text) == winner for text, winner in won]),
        follows_latents=_mean(follows),
        differing_criteria=len(follows),
    )


def measure_fidelity(
    judge: LatentJudge,
    interpreter: Interpreter,
    records: Sequence[Record],
    teacher: Sequence[Trajectory] | None = None,
    similarity: Similarity | None = None,
    spread: Spread = here,
) -> dict[str, Fidelity]:
    """Rows by name. `records` have traces, and `teacher` holds the Stage 1 encoder's latents for those."""
    pairs = [record.pair for record in records]
    prompts = [prompt_of(judge, pair) for pair in pairs]
    states = [{key: c.state for key, c in _criteria(record.trace or "").items()} for record in records]

    def think(shown: Sequence[Pair], noisy: bool = False) -> list[Trajectory]:
        return [rollout.trajectory for rollout in think_through(judge, shown, noisy)]

    def row(trajectories: Sequence[Trajectory], behind: Sequence[States] | None = None) -> Fidelity:
        texts = [reading.text for reading in interpreter.read(prompts, trajectories)]
        return score_texts(texts, records, similarity, behind, spread)

    own = think(pairs)
    rows = {"Own thoughts": row(own), "Own thoughts, noisy": row(think(pairs, noisy=True))}
    if teacher:
        rows["Teacher latents"] = row(teacher)
    rows["Latents removed"] = row([trajectory[:0] for trajectory in own])
    if others := unrelated_partners(pairs):
        rows["Another pair's thoughts"] = row([own[n] for n in others], [states[n] for n in others])
    if not labels_of(judge.description).is_pairwise:
        return rows
    # The hardest control: the rubric and both responses are the same, and only their places differ.
    mirrored = [
        {("B" if side == "A" else "A", number, tag): state for (side, number, tag), state in record.items()}
        for record in states
    ]
    rows["The other order's thoughts"] = row(think([pair.swapped() for pair in pairs]), mirrored)
    return rows


def _criteria(text: str) -> dict[Key, Criterion]:
    """If a criterion is written twice, the first counts."""
    return {(c.response, c.number, c.tag): c for c in reversed(read_criteria(text))}


def _state(criteria: Mapping[Key, Criterion], key: Key) -> State | None:
    return criteria[key].state if key in criteria else None


def _f1(counts: Mapping[tuple[State | None, State | None], int], state: str) -> float:
    """`counts` are by right state and given state."""
    found = sum(count for (right, given), count in counts.items() if right == given == state)
    named = sum(count * outcome.count(state) for outcome, count in counts.items())
    return 2 * found / named


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
