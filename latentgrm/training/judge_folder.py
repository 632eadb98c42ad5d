"""Write a judge: an ordinary Transformers checkpoint whose config holds its settings."""

from pathlib import Path
from typing import Any

from peft import PeftModel

from latentgrm.protocol import JudgeSettings
from latentgrm.training.model_card import write_card


def merged(model: Any) -> Any:
    return model.merge_and_unload() if isinstance(model, PeftModel) else model


def save_judge(model: Any, tokenizer: Any, settings: JudgeSettings, folder: str | Path) -> None:
    """Any adapter is merged into `model`'s weights."""
    model = merged(model)
    settings.write_to(model.config)
    model.config.use_cache = True  # Trainers turn it off.
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_card(folder, model.config, settings)
