"""Stock GRPO with a latent judge as its only reward. See eight_gpus.sh."""

from dataclasses import dataclass

import huggingface_hub
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, TrlParser

from latentgrm import InputError
from latentgrm.data.files import read_rows
from latentgrm.data.records import rubric_text
from latentgrm.generation.chat import as_messages
from latentgrm.protocol import LOCAL_CODE_ONLY
from latentgrm.rewards import JudgeReward


@dataclass
class Inputs:
    model: str
    judge: str
    """A server's URL, or a folder to load beside the policy on every rank."""
    prompts: str
    """A file or a hub id with the columns `prompt` (or `instruction`) and `rubric`."""
    comparison_log: str | None = None


def parse(fields: dict) -> dict:
    prompt, rubric = fields.get("prompt") or fields.get("instruction"), rubric_text(fields.get("rubric"))
    if not (prompt and rubric):
        raise InputError("each row needs a prompt and a rubric")
    return {"prompt": as_messages(prompt), "rubric": rubric}


def main() -> None:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    inputs, config = TrlParser((Inputs, GRPOConfig)).parse_args_and_config()
    rows = []
    for row in read_rows(inputs.prompts):
        if isinstance(parsed := row.parse(parse), InputError):
            raise SystemExit(f"{row.location}: {parsed}")
        rows.append(parsed)
    reward = JudgeReward(inputs.judge, log_file=inputs.comparison_log)
    config.model_init_kwargs = LOCAL_CODE_ONLY | (config.model_init_kwargs or {})
    trainer = GRPOTrainer(inputs.model, reward, config, train_dataset=Dataset.from_list(rows))
    trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
