"""What a recipe's stages share: its backbone, its data, and the way a stage is trained."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from accelerate import PartialState
from datasets import load_from_disk
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from latentgrm.chunking import Chunker
from latentgrm.data.graded import GradedResponse
from latentgrm.data.prompt.encoder import PromptEncoder
from latentgrm.data.records import Record
from latentgrm.launching.checkpoints import train_resumably
from latentgrm.launching.processes import on_main_process
from latentgrm.launching.run_folder import RunFolder, Stage, checkpoint_folder, content_key, weights_key
from latentgrm.launching.trainer_config import deciding_fields
from latentgrm.protocol import LOCAL_CODE_ONLY, Pair
from latentgrm.training.dataset.examples import is_graded
from latentgrm.training.dataset.lengths import Lengths
from latentgrm.training.dataset.surprise import Surprise
from latentgrm.training.modeling import scratch
from latentgrm.training.modeling.backbones import check_window, trainable_config
from latentgrm.training.modeling.muon import MuonWithAdamW
from latentgrm.training.pipeline.data_stage import load_records, load_responses, save_splits
from latentgrm.training.pipeline.preflight import backbone_dtype, check_recipe
from latentgrm.training.pipeline.recipe import Recipe
from latentgrm.training.pipeline.sizing import fit_sizes
from latentgrm.training.pipeline.splits import Splits, read_splits
from latentgrm.training.pipeline.stage_config import (
    READERS,
    learns_grades,
    stage_config,
    stage_lora,
    stage_names,
    stage_section,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Stages:
    splits: Splits
    """On the main process alone."""

    def __init__(self, recipe: Recipe, num_processes: int) -> None:
        check_recipe(recipe, num_processes)
        self.recipe, self.run, self.num_processes = recipe, RunFolder(recipe.output_dir), num_processes
        self.config = partial(stage_config, recipe, num_processes=num_processes)
        self.dtype = backbone_dtype(recipe)
        self.names = ["backbone", "data", *stage_names(recipe), "targets", "judge", "report"]
        self.names += [] if recipe.interpreter is None else ["thoughts", "held_out_targets", "fidelity"]

    def prepare(self) -> None:
        """The backbone and data stages."""
        # A backbone that cannot be trained is refused before its weights are fetched.
        config = trainable_config(self.recipe.model) if self.recipe.model else None
        on_main_process(self._read_records)
        self.backbone, self.weights = self._find_backbone()
        self.tokenizer = AutoTokenizer.from_pretrained(self.backbone, trust_remote_code=False)
        config = config or trainable_config(self.backbone)
        sizing = on_main_process(lambda: fit_sizes(self.recipe, self.splits, self.tokenizer, config))
        self.settings, self.rate, choice = sizing
        if choice:
            on_main_process(lambda: logger.info(choice))
        self.data = self._prepare_data()
        train = load_from_disk(self.data.path / "train")  # Mapped, not read into memory.
        self.lengths, self.is_graded = Lengths.of(train), is_graded(train)
        check_window(config, self.lengths)

    @cached_property
    def surprise(self) -> Surprise:
        return Surprise(load_from_disk(self.data.path / "train"))

    def trained(
        self, name: str, inputs: Any, make_trainer: Callable[[str, Any], tuple[Any, Callable]]
    ) -> Stage:
        """`make_trainer` returns the trainer, and a function that saves its result to a folder."""

        def build(folder: Path) -> None:
            args = self.config(name, checkpoint_folder(folder))
            trainer, save = make_trainer(name, args)
            has_other_rows = name in READERS or (self.recipe.grading and not learns_grades(name))
            if args.surprise_weight and not has_other_rows:
                trainer.surprise = self.surprise
            if self.recipe.muon:
                options = {"learning_rate": args.learning_rate, "weight_decay": args.weight_decay}
                trainer.optimizer_cls_and_kwargs = MuonWithAdamW, {"model": trainer.model, **options}
            self.fit(name, trainer, folder)
            on_main_process(lambda: save(folder))

        inputs = [
            inputs,
            self.data.digest,
            self.dtype,
            stage_lora(self.recipe, name),
            self.recipe.muon,
            deciding_fields(stage_section(self.recipe, name), self.num_processes),
        ]
        return self.run.stage(name, inputs, build, on_all_processes=True)

    def fit(self, name: str, trainer: Any, folder: Path) -> None:
        train_resumably(trainer, self.run.path, folder)

    def over_records(self, split: str, work: Callable[[], T]) -> T:
        """Do work whose time grows with the split's records. A pilot scales it up from a sample."""
        return work()

    def held_out(self) -> tuple[str, list[Record]]:
        """The test split's name and records, or else the validation split's."""
        split = "test" if (self.data.path / "test.jsonl").exists() else "validation"
        return split, self.records_of(split)

    def held_out_responses(self) -> tuple[str, list[GradedResponse]]:
        """`held_out` for graded responses. Without `grading` there are none."""
        test = load_responses(self.data.path, "test")
        return ("test", test) if test else ("validation", load_responses(self.data.path, "validation"))

    def training_pairs(self, graded: bool = False) -> list[Pair]:
        """Empty on all processes but the main one."""
        if not PartialState().is_main_process:
            return []
        return [each.pair for _, each in (self.splits.graded["train"] if graded else self.splits.train)]

    def records_of(self, split: str) -> list[Record]:
        return load_records(self.data.path / f"{split}.jsonl", self.settings.description)

    @property
    def encoder(self) -> PromptEncoder:
        return PromptEncoder(self.tokenizer, self.settings)

    def new_chunker(self) -> Chunker:
        return Chunker(self.tokenizer, self.rate, **self.recipe.chunking.model_dump(exclude={"rate"}))

    def load(self, name: str) -> Any:
        return AutoModelForCausalLM.from_pretrained(name, dtype=self.dtype, **LOCAL_CODE_ONLY)

    def _read_records(self) -> None:
        recipe = self.recipe
        self.splits = read_splits(recipe.data, recipe.judge.description, recipe.grading, self.run.path)

    def _find_backbone(self) -> tuple[str, Any]:
        """Its name, and something that changes when its weights do."""
        recipe = self.recipe
        if recipe.model is None:
            texts, shape = lambda: self.splits.texts(recipe.judge), recipe.from_scratch or {}

            def build(folder: Path) -> None:
                set_seed(recipe.seed)
                tokenizer = scratch.train_tokenizer(texts(), **shape)
                tokenizer.save_pretrained(folder)
                scratch.new_backbone(tokenizer, **shape).save_pretrained(folder)

            inputs = [lambda: content_key(texts()), recipe.from_scratch, recipe.seed]
            stage = self.run.stage("backbone", inputs, build)
            return str(stage.path), stage.digest
        return recipe.model, weights_key(recipe.model)

    def _prepare_data(self) -> Stage:
        def build(folder: Path) -> None:
            save_splits(self.splits, self.encoder, self.new_chunker(), self.recipe.rewards, folder)
            pa.default_memory_pool().release_unused()  # It would keep the freed datasets' memory.

        # Noise and top-K leave the data as it is; the markers reach every later stage through this key.
        prompt = replace(self.settings, top_k=0, noise_scale=0, rubric_source="").to_dict()
        inputs = [
            lambda: self.splits.lazy_rows(),
            lambda: self.splits.left_out + self.splits.ties,
            prompt,
            self.recipe.chunking.model_copy(update={"rate": self.rate}),
            self.encoder.text_tokenizer.to_str(),
        ]
        stage = self.run.stage("data", [inputs, self.recipe.rewards], build)
        return replace(
            stage, digest=content_key([stage.digest, self.settings.closing_ids, self.settings.label_ids])
        )
