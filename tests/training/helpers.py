"""Small trainers and datasets for the training tests."""

import random

import torch
from datasets import Dataset
from peft import LoraConfig

from latentgrm import Stage1Config, Stage1Trainer, Stage2Config, Stage2Trainer
from latentgrm.latent import Trajectory
from latentgrm.training.autoencoder import TraceAutoencoder
from latentgrm.training.examples import with_latents
from tests.tiny import random_backbone, task_settings, task_tokenizer

QUIET = {
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "save_strategy": "no",
    "dataloader_pin_memory": False,
    "activation_checkpointing": False,
}
ONE_PLAIN_STEP = {
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 1.0,
    "warmup_steps": 0,
    "weight_decay": 0.0,
    "max_grad_norm": 0,
}


def lora(**fields):
    """Both matrices start random, so that each has a gradient."""
    defaults = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM", "init_lora_weights": False}
    return LoraConfig(**(defaults | fields))


def ragged_dataset(count=5, seed=0):
    """Examples that differ in every length, with latents."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rows, latents = [], []
    for key in range(count):
        sizes = [rng.randint(1, 6) for _ in range(rng.randint(1, 6))]
        rows.append(
            {
                "key": key,
                "prompt_ids": rng.choices(range(5, 500), k=rng.randint(3, 20)),
                "trace_ids": rng.choices(range(5, 500), k=sum(sizes)),
                "boundaries": [sum(sizes[: index + 1]) for index in range(len(sizes))],
                "winner": key % 2,
            }
        )
        token_ids = torch.tensor([rng.sample(range(5, 500), 10) for _ in sizes])
        latents.append(Trajectory(token_ids, torch.randn(len(sizes), 10, generator=generator).softmax(-1)))
    return with_latents(Dataset.from_list(rows), latents)


def autoencoder(use_lora=False, **shape):
    # Labels of two tokens, so that the closing tokens are more than the end marker.
    settings = task_settings(labels=("Response A", "Response B"))
    model = TraceAutoencoder(random_backbone(**shape), settings, lora() if use_lora else None)
    with torch.no_grad():  # Mistaking one half for the other should show.
        for name, weight in model.learned_weights().items():
            if not name.startswith("decoder."):
                weight.add_(0.02 * torch.randn_like(weight))
    return model


def stage1(folder, model, dataset=None, **fields):
    args = Stage1Config(str(folder), **(QUIET | {"min_distinct_tokens": 0} | fields))
    return Stage1Trainer(model, args, dataset or ragged_dataset(), processing_class=task_tokenizer())


def stage2(folder, use_lora=False, **fields):
    return Stage2Trainer(
        random_backbone(),
        Stage2Config(str(folder), **(QUIET | fields)),
        ragged_dataset(),
        processing_class=task_tokenizer(),
        settings=task_settings(labels=("Response A", "Response B")),
        peft_config=lora() if use_lora else None,
    )


def trained_weights(trainer):
    trainer.train()
    return {
        name: weight.detach() for name, weight in trainer.model.named_parameters() if weight.requires_grad
    }
