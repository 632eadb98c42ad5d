"""The stages from a recipe's data to its judge, its baselines and their scores."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import Any

from accelerate import PartialState
from datasets import Dataset
from peft import PeftModel
from transformers import set_seed

from latentgrm.judging.calibration import calibrate, calibrate_grades
from latentgrm.judging.judge import LatentJudge
from latentgrm.judging.plan import Backend
from latentgrm.launching.processes import on_main_process
from latentgrm.launching.run_folder import LOG_NAME, Stage, checkpoint_folder
from latentgrm.launching.trainer_config import lora_config
from latentgrm.protocol import Calibration, Grading, JudgeSettings
from latentgrm.training.dataset.direct import direct_targets
from latentgrm.training.judge_folder import save_judge, shareable
from latentgrm.training.model_card import add_results
from latentgrm.training.modeling.autoencoder import TraceAutoencoder
from latentgrm.training.pipeline.data_stage import load_datasets, load_responses
from latentgrm.training.pipeline.report import score_grader, score_judge, with_findings
from latentgrm.training.pipeline.sharing import open_shared
from latentgrm.training.pipeline.stage_config import BASELINES, stage_names
from latentgrm.training.pipeline.stages import Stages
from latentgrm.training.trainers.baselines import BaselineTrainer, baseline_settings
from latentgrm.training.trainers.stage1 import PHASES, Stage1Trainer
from latentgrm.training.trainers.stage2 import Stage2Trainer

logger = logging.getLogger(__name__)


class JudgeStages(Stages):
    def run_stages(self) -> dict[str, Any]:
        recipe, run, weights = self.recipe, self.run, self.weights
        self.start = self.backbone
        baselines = {}
        if recipe.start_from_explicit:
            start = baselines["explicit"] = self.baseline("explicit")
            self.start, weights = str(start.path), start.digest

        self.stage1: Stage | None = None
        for self.phase in filter(PHASES.__contains__, stage_names(recipe)):
            previous: str | None = self.stage1.digest if self.stage1 else None
            self.stage1 = self.trained(
                self.phase, [weights, self.settings.top_k, previous], self._train_phase
            )
        source = self.stage1.digest if self.stage1 else ["direct", self.settings.top_k]
        self.learnt = learnt = [weights, source, self.data.digest, self.dtype]
        self.targets = run.stage("targets", learnt, self._export_targets, on_all_processes=True)
        inputs: Any = [learnt, self.targets.digest, replace(self.settings, rubric_source="").to_dict()]
        self.stage2 = self.trained("stage2", inputs, self._train_stage2)
        inputs = [inputs, self.stage2.digest, recipe.calibration_tolerance, self.settings.rubric_source]
        self.judge = run.stage("judge", inputs, self._make_judge, on_all_processes=True)
        on_main_process(self.announce_judge)

        for name in BASELINES:
            if name in stage_names(recipe) and name not in baselines:
                baselines[name] = self.baseline(name)
        judges = {name: baselines[name] for name in BASELINES if name in baselines} | {"judge": self.judge}
        inputs = [self.data.digest, [judge.digest for judge in judges.values()]]
        scored = run.stage("report", inputs, partial(self._score, judges), on_all_processes=True)
        report = with_findings(
            json.loads((scored.path / "report.json").read_bytes()), self.held_out()[1], self.encoder
        )
        on_main_process(lambda: add_results(self.judge.path, report))
        return report

    def baseline(self, name: str) -> Stage:
        return self.trained(name, [self.weights, self.settings.to_dict()], self._train_baseline)

    def _train_baseline(self, name: str, args: Any) -> tuple[Any, Callable]:
        settings = baseline_settings(name, self.settings, self.rate)
        data = load_datasets(self.data.path, graded=False)
        if args.eval_strategy == "no":
            del data["eval_dataset"]
        set_seed(self.recipe.seed)
        trainer = BaselineTrainer(self.load(self.backbone), args, **self._common(settings), **data)
        return trainer, lambda folder: save_judge(trainer.model, self.tokenizer, settings, folder)

    def _train_phase(self, name: str, args: Any) -> tuple[Any, Callable]:
        data = load_datasets(self.data.path, graded=False)
        trainer = Stage1Trainer(self.new_autoencoder(), args, processing_class=self.tokenizer, **data)
        return trainer, trainer.model.save

    def target_writer(self, folder: Path) -> Callable[[Dataset, str], None]:
        """Saves examples with their latents, by the recipe's `targets`, under a name. For all processes."""

        def write_direct(dataset: Dataset, name: str) -> None:
            on_main_process(
                lambda: direct_targets(dataset, self.surprise, self.settings).save_to_disk(folder / name)
            )

        def write_encoded(dataset: Dataset, name: str) -> None:
            on_main_process(partial(trainer.export_targets(dataset).save_to_disk, folder / name))

        if not self.stage1:
            return write_direct
        trainer, _ = self._train_phase(self.phase, self.config(self.phase, checkpoint_folder(folder)))
        return write_encoded

    def _export_targets(self, folder: Path) -> None:
        write, datasets = self.target_writer(folder), load_datasets(self.data.path).values()
        for name, dataset in zip(("train", "validation"), datasets, strict=True):
            self.over_records(name, partial(write, dataset, name))

    def _train_stage2(self, name: str, args: Any) -> tuple[Any, Callable]:
        data = load_datasets(self.targets.path)
        trainer = Stage2Trainer(self.new_decoder(), args, **self._common(self.settings), **data)
        return trainer, trainer.model.save_pretrained

    def _make_judge(self, folder: Path) -> None:
        config = on_main_process(partial(self._assemble_judge, folder))
        # Calibrate the saved weights, on the path that users will run them on.
        backend = open_shared(LatentJudge, folder).source.backend
        # Training pairs decide no rollout, so it is enough that the main process, which saves, has them.
        calibration = self._calibrate(backend)
        grading = self._calibrate_grades(backend) if self.settings.grading else None
        replace(shareable(self.settings), calibration=calibration, grading=grading).write_to(config)
        on_main_process(partial(config.save_pretrained, folder))

    def _assemble_judge(self, folder: Path) -> Any:
        """Save the merged weights, and return their config."""
        if self.recipe.lora:
            model = PeftModel.from_pretrained(self.new_decoder(), self.stage2.path, torch_device="cpu")
        else:
            model = self.load(str(self.stage2.path))
        model.config.name_or_path = self.recipe.model or ""  # For the card: not an earlier stage's folder.
        save_judge(model, self.tokenizer, self.settings, folder)
        return model.cpu().config

    def _calibrate(self, backend: Backend) -> Calibration | None:
        steps = int(median_low(self.lengths.latents[~self.is_graded]))
        records = self.records_of("validation")
        seen, tolerance = self.training_pairs(), self.recipe.calibration_tolerance
        calibration = self.over_records(
            "validation", partial(calibrate, records, self.encoder, backend, steps, tolerance, seen)
        )
        if calibration:
            logger.info("Early exits: %s", calibration.early_exits)
        else:
            logger.info("Too few validation pairs to calibrate: the judge will think in full.")
        return calibration

    def _calibrate_grades(self, backend: Backend) -> Grading:
        steps = int(median_low(self.lengths.latents[self.is_graded]))
        responses, tolerance = load_responses(self.data.path, "validation"), self.recipe.calibration_tolerance
        seen = self.training_pairs(graded=True)
        grading = self.over_records(
            "validation", partial(calibrate_grades, responses, self.encoder, backend, steps, tolerance, seen)
        )
        if grading.calibration:
            logger.info("Early exits of grades: %s", grading.calibration.early_exits)
        else:
            logger.info("Too few validation responses for early exits: a grade will think in full.")
        return grading

    def announce_judge(self) -> None:
        """Hours before the report, if baselines are still to train."""
        log = self.stage2.path / LOG_NAME
        entries = json.loads(log.read_bytes()) if log.exists() else []
        scored = [entry for entry in entries if "eval_accuracy" in entry]
        if best := max(scored, key=lambda entry: entry["eval_score"], default=None):
            figures = (100 * best[f"eval_{name}"] for name in ("accuracy", "termination_rate"))
            logger.info("The judge is ready: on validation pairs, %.1f%% right and %.1f%% stopped.", *figures)

    def _score(self, judges: dict[str, Stage], folder: Path) -> None:
        split, records = self.held_out()
        scores: dict[str, Any] = {}
        report = {"split": split, "pairs": len(records), "scores": scores}
        report |= {"processes": self.num_processes} if self.num_processes > 1 else {}
        graded_split, responses = self.held_out_responses()
        for name, stage in judges.items():
            judge = open_shared(LatentJudge, stage.path)
            scores |= self.over_records("held_out", partial(score_judge, name, judge, records))
            if name == "judge" and responses:
                grades = self.over_records("held_out", partial(score_grader, judge, responses))
                report["grades"] = {"split": graded_split, **grades}
            del judge  # Before the next is loaded.
        on_main_process(lambda: (folder / "report.json").write_text(json.dumps(report, indent=1)))

    def new_decoder(self) -> Any:
        """What Stage 2 starts from: Stage 1's decoder, or without Stage 1 the backbone."""
        if self.stage1:  # On the host, each process would merge a copy.
            return self.new_autoencoder().to(PartialState().device).into_decoder()
        set_seed(self.recipe.seed)
        return self.load(self.start).to(PartialState().device)

    def _common(self, settings: JudgeSettings) -> dict[str, Any]:
        lora = lora_config(self.recipe.lora)
        return {"processing_class": self.tokenizer, "settings": settings, "peft_config": lora}

    def new_autoencoder(self) -> TraceAutoencoder:
        """As the last finished phase left it."""
        set_seed(self.recipe.seed)
        autoencoder = TraceAutoencoder(self.load(self.start), self.settings, lora_config(self.recipe.lora))
        if self.stage1:
            autoencoder.load(self.stage1.path)
        return autoencoder
