"""What crosses a process boundary: a judge's saved settings, requests and verdicts. No torch."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from latentgrm.description import ONE_RESPONSE, JudgeDescription, LabelSet, Side, as_tuples, labels_of
from latentgrm.errors import InputError, OptionsError

FORMAT_VERSION = 2
"""Format 2 adds `description`, `grading` and `one_order`. A judge with none is saved in format 1."""
CONFIG_KEY = "latentgrm"
"""The key in a judge's `config.json` that holds its `JudgeSettings`."""
INTERPRETER_KEY = "latentgrm_interpreter"
"""The further key that marks an interpreter's."""

IDENTITY_HEADER = "LatentGRM-Judge"
"""The response header in which a server gives a digest of its judge."""

MAX_VOTES = 64
NOT_A_GRADER = "this judge was not trained to grade. Train one with a `grading` section in its recipe"
_FORMAT_2 = ("description", "grading")

LOCAL_CODE_ONLY = {"trust_remote_code": False, "use_kernels": False}
"""For every model that is loaded: by default, Transformers fetches kernels from the Hub and runs them."""

_MARKS = ("truncated", "rubric", "unfamiliar", "unanswered", "label", "probabilities", "score")
"""The fields that a stored verdict may lack."""

Unanswered = Literal["A", "B", "both", "response"]
Reasoning = Literal["latent", "explicit", "none"]


def draw_key(*parts: object) -> int:
    """A 32-bit key for random draws that depends on the given numbers, strings and tuples alone."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def is_url(model: object) -> bool:
    return str(model).lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class EarlyExit:
    """Read the verdict after `steps` latents, and keep it if the log-odds reach `margin` either way."""

    steps: int
    margin: float
    scale: float = 1.0
    """Multiplies log-odds of such an early read-out, so that `p_a` says how often such verdicts hold."""
    one_order: bool = False
    """Whether it reads a pair's first order alone. Such exits come before the others."""


@dataclass(frozen=True)
class Familiarity:
    """What the calibration pairs were like, as `judging.familiarity` measures it. By default, any pair."""

    ngrams: str = field(default="", repr=False)
    """A Bloom filter of the training pairs' commonest n-grams, in base64."""
    limits: dict[str, float] = field(default_factory=dict, repr=False, hash=False)
    """The most that a familiar pair may have of each measure."""

    def __post_init__(self) -> None:
        if self.limits and not base64.b64decode(self.ngrams, validate=True):
            raise ValueError("limits without n-grams")


@dataclass(frozen=True)
class Calibration:
    """When the default protocol stops thinking. Noisy votes are added only below `vote_margin`."""

    early_exits: tuple[EarlyExit, ...]
    vote_margin: float
    familiarity: Familiarity | None = None
    """The pairs for which those hold. Any other thinks in full, and without this, all do."""

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Calibration":
        exits = tuple(EarlyExit(**early_exit) for early_exit in saved["early_exits"])
        familiarity = saved.get("familiarity")
        return cls(exits, saved["vote_margin"], Familiarity(**familiarity) if familiarity else None)


@dataclass(frozen=True)
class Grading:
    """How a judge grades one response: a single read-out gives the log-odds of every criterion."""

    template: str
    """The user message, with `{instruction}`, `{rubric}` and `{response}`."""
    criterion_ids: tuple[int, ...]
    """A token for each place in a rubric. Its logit, less the last label's, says if that criterion is met."""
    calibration: Calibration | None = None
    scale: float = 1.0
    """Multiplies the log-odds after a whole trajectory, as `EarlyExit.scale` does for a part."""

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Grading":
        calibration = saved["calibration"] and Calibration.from_dict(saved["calibration"])
        return cls(**as_tuples(saved | {"calibration": calibration}))


@dataclass(frozen=True, kw_only=True)
class JudgeSettings:
    """Everything, beyond weights and tokenizer, that is needed to use a judge as it was trained."""

    reasoning: Reasoning = "latent"
    template: str
    """The user message, with `{instruction}`, `{rubric}`, `{response_a}` and `{response_b}`."""
    prefix_ids: tuple[int, ...]
    """The chat template's tokens before that message."""
    suffix_ids: tuple[int, ...]
    """Its tokens after the message, through the start marker."""
    closing_ids: tuple[int, ...]
    """The end marker, then any tokens with which all labels begin."""
    label_ids: tuple[int, ...]
    """For each label, the first token in which it differs from the others."""
    top_k: int = 10
    noise_scale: float = 1.0
    max_steps: int = 256
    max_prompt_tokens: int
    rubric_source: str = "the training data"
    """The model that wrote the training rubrics (a folder, a hub id or `URL#NAME`), or else a description."""
    calibration: Calibration | None = None
    description: JudgeDescription | None = None
    """None for a judge that says A or B, and reads no further column."""
    grading: Grading | None = None
    """None for a judge that was not trained to grade."""

    @property
    def criterion_ids(self) -> tuple[int, ...]:
        return self.grading.criterion_ids if self.grading else ()

    @property
    def readout_ids(self) -> tuple[int, ...]:
        """The tokens whose logits a read-out keeps."""
        return (*self.criterion_ids, *self.label_ids)

    def for_grades(self) -> "JudgeSettings":
        """With the prompt and the early exits of grades in place of those of verdicts."""
        if self.grading is None:
            raise OptionsError(NOT_A_GRADER)
        template, calibration = self.grading.template, self.grading.calibration
        return replace(self, template=template, description=ONE_RESPONSE, calibration=calibration)

    @property
    def labels(self) -> LabelSet:
        return labels_of(self.description)

    @property
    def format_version(self) -> int:
        has_one_order = self.calibration and any(each.one_order for each in self.calibration.early_exits)
        return 2 if has_one_order or any(getattr(self, name) for name in _FORMAT_2) else 1

    @property
    def end_id(self) -> int:
        return self.closing_ids[0]

    def to_dict(self) -> dict[str, Any]:
        """Run folders hold digests of it, so a field that format 1 lacks appears only if it is set."""
        return asdict(
            self,
            dict_factory=lambda items: {k: v for k, v in items if v or k not in (*_FORMAT_2, "one_order")},
        )

    def write_to(self, config: Any) -> None:
        """Store the settings in a Transformers config, which `save_pretrained` then writes."""
        setattr(config, CONFIG_KEY, {"format_version": self.format_version, **self.to_dict()})

    @classmethod
    def from_config(cls, config: Any) -> "JudgeSettings":
        name = getattr(config, "name_or_path", "") or "This model"
        saved = dict(getattr(config, CONFIG_KEY, None) or {})
        if not saved:
            raise InputError(
                f"{name} is not a LatentGRM judge: its config.json has no '{CONFIG_KEY}' entry. "
                "`latentgrm train` writes one to the `judge` folder of its run."
            )
        version = saved.pop("format_version", None)
        if version not in (1, FORMAT_VERSION):
            raise InputError(
                f"{name} has judge format {version}, and this LatentGRM reads up to {FORMAT_VERSION}. "
                "Upgrade LatentGRM."
            )
        try:
            if calibration := saved.get("calibration"):
                saved["calibration"] = Calibration.from_dict(calibration)
            if description := saved.get("description"):
                saved["description"] = JudgeDescription.from_dict(description)
            if grading := saved.get("grading"):
                saved["grading"] = Grading.from_dict(grading)
            return cls(**as_tuples(saved))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"The '{CONFIG_KEY}' entry of {name}'s config.json is damaged: {error}"
            ) from None


@dataclass(frozen=True)
class JudgeInfo:
    """What a client needs to know of a server's judge: the answer of `GET /v1/judge/info`."""

    identity: str
    rubric_source: str | None
    """None for a judge that reads no rubric."""
    max_prompt_tokens: int
    description: JudgeDescription | None = None
    """Its fields and labels. The prompt's text stays on the server."""
    grades: bool = False
    """Whether it was trained to grade one response."""


@dataclass(frozen=True)
class Pair:
    """Two responses to one instruction, and the rubric to judge them by.

    For a judge of one response, that is `response_a`, and `response_b` is empty.
    """

    instruction: str
    response_a: str
    response_b: str
    rubric: str | None = None
    columns: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The names and texts of the further columns that a described judge reads."""

    def swapped(self) -> "Pair":
        return Pair(self.instruction, self.response_b, self.response_a, self.rubric, self.columns)

    def to_dict(self) -> dict[str, Any]:
        """Saved results hold digests of it, so `columns` appears only if there are any."""
        return {name: value for name, value in vars(self).items() if value or name != "columns"}


@dataclass(frozen=True, kw_only=True)
class JudgeOptions:
    """How to reach a verdict."""

    protocol: Literal["adaptive", "paper"] = "adaptive"
    """`adaptive` spends orders, steps and votes by difficulty; `paper` is a noisy majority in one order."""
    votes: int = 5
    """The most rollouts in each order."""
    seed: int = 0
    early_stop: bool = True
    """False runs every vote to its end, even when the verdict is settled."""
    min_steps: int = 0
    max_steps: int | None = None
    """Lowers the judge's own cap on the steps of a rollout."""
    keep_reasoning: bool = False
    """Also judge a response's own leading `<think>` block."""
    truncate: bool = False
    """Shorten an over-long pair and mark its verdict, in place of refusing it."""
    trajectories: bool = False
    """Return the rollouts behind each verdict, as `Verdict.thoughts`."""
    both_orders: bool | None = None
    """Whether an early exit needs the second order to agree. By default only in `for_scores`."""

    def for_scores(self) -> "JudgeOptions":
        """For rankings and rewards. Equally good responses are common there, and one order hides a tie."""
        return replace(self, both_orders=self.both_orders is not False)

    def to_dict(self) -> dict[str, Any]:
        """Saved results hold digests of it, so `both_orders` appears only if it is set."""
        return {name: value for name, value in vars(self).items() if (name, value) != ("both_orders", None)}

    def __post_init__(self) -> None:
        if self.protocol not in ("adaptive", "paper"):
            raise InputError(f"protocol must be 'adaptive' or 'paper', not {self.protocol!r}")
        for name in ("seed", "min_steps", "max_steps"):
            if type(value := getattr(self, name)) is not int and (value, name) != (None, "max_steps"):
                raise InputError(f"{name} must be a whole number, not {value!r}")
        if type(self.votes) is not int or not 1 <= self.votes <= MAX_VOTES:
            raise InputError(f"votes must be a whole number from 1 to {MAX_VOTES}, not {self.votes!r}")
        if self.min_steps < 0 or (self.max_steps is not None and self.max_steps < self.min_steps):
            raise InputError(f"need 0 <= min_steps <= max_steps, not {self.min_steps} and {self.max_steps}")


def split_options(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that are fields of `JudgeOptions`, and the rest."""
    rest = dict(keywords)
    return {name: rest.pop(name) for name in JudgeOptions.__annotations__ if name in rest}, rest


@dataclass(frozen=True)
class SavedRollout:
    """One rollout behind a verdict, complete enough to replay."""

    swapped: bool
    """Whether the judge was shown response B first."""
    log_odds: float
    """In favour of response A, whichever was shown first. Of one response, see `Rollout.log_odds`."""
    token_ids: list[list[int]]  # [steps][top_k]
    weights: list[list[float]]  # [steps][top_k]
    ended: bool
    """Whether the judge wanted to stop here. False after an early verdict, or at the step cap."""


@dataclass(frozen=True)
class Verdict:
    """A judge's decision on one pair, and what it cost."""

    winner: Side | None
    """None for an exact tie."""
    p_a: float
    """The chance that A is better, a tie counting half. 0.5 from a judge of one response."""
    rollouts: int
    latent_steps: int
    """Summed over rollouts."""
    cap_hits: int = 0
    """Rollouts that reached the step cap and were closed there."""
    thoughts: tuple[SavedRollout, ...] | None = None
    truncated: bool = False
    """Whether the judge read a shortened pair."""
    rubric: str | None = None
    """The rubric that was written for the pair, if it came without one."""
    unfamiliar: bool = False
    """Whether the pair is unlike those that the judge was calibrated on. If so, it gets no early exit."""
    unanswered: Unanswered | None = None
    """The response whose answer is empty or unfinished. It loses, and two of them tie."""
    label: str | None = None
    """The likeliest label. This and the next two come from a judge that has a description."""
    probabilities: dict[str, float] | None = field(default=None, hash=False)
    score: float | None = None
    """The expected score, if the labels are ordered."""

    def to_dict(self) -> dict[str, Any]:
        optional = ("thoughts", "rubric", "label", "probabilities", "score")
        fields = asdict(self).items()
        return {name: value for name, value in fields if value is not None or name not in optional}

    @classmethod
    def field_names(cls, description: JudgeDescription | None) -> tuple[str, ...]:
        """Those that a judge's results may hold."""
        names = tuple(cls.__annotations__)
        return names if description else names[: names.index("label")]

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Verdict":
        saved = fields.get("thoughts")
        thoughts = None if saved is None else tuple(SavedRollout(**thought) for thought in saved)
        counts = (fields["rollouts"], fields["latent_steps"], fields["cap_hits"])
        # In a plain judge's results, `label` and `score` are the user's own columns.
        is_described = isinstance(fields.get("probabilities"), dict)
        names = _MARKS if is_described else _MARKS[: _MARKS.index("label")]
        marks = {name: fields[name] for name in names if name in fields}
        sides: dict[str, Any] = {"winner": None, "p_a": 0.5} | fields if is_described else fields
        return cls(sides["winner"], sides["p_a"], *counts, thoughts, **marks)


@dataclass(frozen=True)
class CriterionGrade:
    number: int
    p_met: float


@dataclass(frozen=True)
class Grade:
    """How one response fares under its rubric. The fields after `criteria` are those of a `Verdict`."""

    score: float
    """From 0 to 1: the expected share of the rubric's weight. One hard rule outweighs all principles."""
    criteria: tuple[CriterionGrade, ...]
    rollouts: int = 0
    latent_steps: int = 0
    cap_hits: int = 0
    thoughts: tuple[SavedRollout, ...] | None = None
    truncated: bool = False
    rubric: str | None = None
    unfamiliar: bool = False
    unanswered: Unanswered | None = None

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self).items()
        return {name: value for name, value in fields if value is not None or name == "unanswered"}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Grade":
        own = {name: fields[name] for name in cls.__annotations__ if fields.get(name) is not None}
        parts: dict[str, Any] = {"criteria": CriterionGrade, "thoughts": SavedRollout}
        for name in parts.keys() & own:
            own[name] = tuple(parts[name](**each) for each in own[name])
        return cls(**own)
