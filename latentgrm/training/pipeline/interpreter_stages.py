"""The stages from a finished judge to its interpreter, and that interpreter's fidelity."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from datasets import load_from_disk
from transformers import set_seed

from latentgrm.evaluation.overlap import BertScore
from latentgrm.interpretation.explaining.fidelity import measure_fidelity, score_texts
from latentgrm.interpretation.explaining.interpreter import Interpreter
from latentgrm.interpretation.explaining.readout import prompt_of, think_through
from latentgrm.interpretation.explaining.replay_hidden import read_hidden_states
from latentgrm.judging.judge import LatentJudge
from latentgrm.launching.processes import in_shares, on_main_process, together
from latentgrm.launching.run_folder import Stage
from latentgrm.launching.trainer_config import lora_config
from latentgrm.protocol import Pair
from latentgrm.training.dataset.examples import batches, build_dataset, with_traces
from latentgrm.training.pipeline.data_stage import load_datasets
from latentgrm.training.pipeline.judge_stages import JudgeStages
from latentgrm.training.pipeline.sharing import open_shared
from latentgrm.training.pipeline.stage_config import READERS, examples_for, stage_lora, stage_names
from latentgrm.training.thoughts import add_thoughts, open_judge
from latentgrm.training.trainers.interpreter import InterpreterTrainer
from latentgrm.training.trainers.interpreter_controls import PromptOnlyTrainer, ReplayHiddenTrainer

logger = logging.getLogger(__name__)


class AllStages(JudgeStages):
    """The judge's stages, and then the interpreter's, if the recipe has one."""

    def run_stages(self) -> dict[str, Any]:
        report, run = super().run_stages(), self.run
        if self.recipe.interpreter is None:
            return report
        inputs: Any = [self.targets.digest, self.judge.digest, self.recipe.seed]
        inputs += [share] if (share := self.recipe.interpreter_share) < 1 else []
        self.rollouts = run.stage("thoughts", inputs, self._roll_out, on_all_processes=True)
        inputs = [self.learnt, self.judge.digest, self.rollouts.digest]
        readers = {
            name: self.trained(name, inputs, self._train_reader)
            for name in filter(READERS.__contains__, stage_names(self.recipe))
        }
        self.split, records = self.held_out()
        self.records = [record for record in records if record.trace][: self.recipe.fidelity.pairs]
        if not self.records:
            logger.info("No %s record has a trace to measure the interpreter against.", self.split)
            return report
        inputs = [self.learnt, len(self.records)]
        teacher = run.stage("held_out_targets", inputs, self._encode_held_out, on_all_processes=True)
        inputs = [teacher.digest, [stage.digest for stage in readers.values()], self.recipe.fidelity]
        fidelity = run.stage(
            "fidelity", inputs, partial(self._measure, readers, teacher), on_all_processes=True
        )
        return report | {"fidelity": json.loads((fidelity.path / "fidelity.json").read_bytes())}

    def _roll_out(self, folder: Path) -> None:
        targets = load_datasets(self.targets.path)["train_dataset"]
        if (count := examples_for(self.recipe, "interpreter", len(targets))) < len(targets):
            targets = targets.shuffle(self.recipe.seed, keep_in_memory=True).take(count)
            targets = targets.flatten_indices(keep_in_memory=True)
        roll_out = partial(add_thoughts, targets, open_judge(self.judge.path), self.recipe.seed)
        dataset = self.over_records("train", roll_out)
        on_main_process(lambda: dataset.save_to_disk(folder / "train"))

    def _train_reader(self, name: str, args: Any) -> tuple[Any, Callable]:
        trainers: dict[str, Callable] = {
            "interpreter": InterpreterTrainer,
            "prompt_only": PromptOnlyTrainer,
            "replay_hidden": ReplayHiddenTrainer,
        }
        judge = {"judge": self.load(str(self.judge.path))} if name == "replay_hidden" else {}
        set_seed(self.recipe.seed)
        trainer = trainers[name](
            # Whichever has already learnt to read these latents.
            self.new_decoder() if self.stage1 else self.load(str(self.judge.path)),
            args,
            train_dataset=load_from_disk(self.rollouts.path / "train"),
            eval_dataset=load_datasets(self.targets.path)["eval_dataset"],
            processing_class=self.tokenizer,
            settings=self.settings,
            peft_config=lora_config(stage_lora(self.recipe, name)),
            **judge,
        )
        return trainer, partial(trainer.save_interpreter, judge=self.judge.path)

    def _encode_held_out(self, folder: Path) -> None:
        def chunk() -> Any:
            # Held-out pairs are known to fit the prompt. A trace too long for the judge gets no latents.
            placed = [("", record) for record in self.records]
            return build_dataset(placed, self.encoder, self.new_chunker(), print, needs_trace=False)

        self.over_records("traced", partial(self.target_writer(folder), on_main_process(chunk), "targets"))

    def _measure(self, readers: dict[str, Stage], teacher: Stage, folder: Path) -> None:
        targets = load_from_disk(teacher.path / "targets")
        fitting = zip(self.records, targets["boundaries"][:], strict=True)
        records = [record for record, chunks in fitting if chunks]
        latents = [
            e.latents for examples in batches(with_traces(targets), 256) for e in examples if e.latents
        ]
        name = self.recipe.fidelity.bertscore
        with together():
            similarity = BertScore.from_pretrained(name) if name else None
        judge, rows = open_shared(LatentJudge, self.judge.path), {}
        if records:
            interpreter = open_shared(Interpreter, readers["interpreter"].path)
            measure = partial(measure_fidelity, judge, interpreter, records, latents, similarity, in_shares)
            rows = self.over_records("explained", measure)
            del interpreter, measure  # Before the next is loaded.
        if records and self.recipe.fidelity.trained_controls:
            for label, texts in _control_texts(readers, judge, [record.pair for record in records]).items():
                rows[label] = score_texts(texts, records, similarity, spread=in_shares)
        report = {"split": self.split, "pairs": len(records), "rows": {k: asdict(v) for k, v in rows.items()}}
        on_main_process(lambda: (folder / "fidelity.json").write_text(json.dumps(report, indent=1)))


def _control_texts(readers: dict[str, Stage], judge: Any, pairs: list[Pair]) -> dict[str, list[str]]:
    """What each trained control writes for the pairs. `judge` is from `open_shared`."""
    prompts = [prompt_of(judge, pair) for pair in pairs]
    trajectories = [made.trajectory for made in think_through(judge, pairs)]
    readings = open_shared(Interpreter, readers["prompt_only"].path).read(
        prompts, [trajectory[:0] for trajectory in trajectories]
    )
    replay = partial(read_hidden_states, readers["replay_hidden"].path, judge.source.backend.own.model)
    given = list(zip(prompts, trajectories, strict=True))
    return {
        "Prompt-only reader": [reading.text for reading in readings],
        "Replay-hidden reader": in_shares(lambda part: replay(*zip(*part, strict=True)), given),
    }
