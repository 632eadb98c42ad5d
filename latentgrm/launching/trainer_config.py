"""From a section of a recipe to a trainer's config, and to the part of it that decides the weights."""

import dataclasses
from types import NoneType
from typing import Any, Literal, get_origin, get_type_hints

import torch
from peft import LoraConfig
from pydantic import ConfigDict, TypeAdapter, ValidationError

from latentgrm.errors import InputError
from latentgrm.launching.launch import check_config
from latentgrm.launching.recipe_file import LoraRecipe, Section, refuse_unknown, union_members

_DEFAULTS: Section = {
    "dataloader_pin_memory": False,
    "per_device_train_batch_size": 2,
    "warmup_steps": 0.05,
    "weight_decay": 0.01,
    "logging_steps": 0.05,
    "save_steps": 0.1,
    "save_total_limit": 2,  # Stage 2's best is kept beside them.
    "eval_steps": 0.25,
}
_SET_BY_THE_PIPELINE = (
    "output_dir",
    "phase",
    "ddp_timeout",
    "reward_temperature",
    "max_length",
    "packing",
    "dataset_kwargs",
    "model_init_kwargs",
)
_SET_ELSEWHERE = {
    **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config"), "choose it with `accelerate launch --config_file`"),
    "push_to_hub": "name a repository under `hub`, as in `hub: {judge: OWNER/NAME}`",
    "resume_from_checkpoint": "a rerun resumes by itself",
    "save_on_each_node": "all machines share the run's folder",
    "save_only_model": "a rerun needs the optimiser's state",
}
_WITHOUT_EFFECT_ON_WEIGHTS = (
    "activation_checkpointing",
    "compile_layers",
    "dataloader_num_workers",
    "ddp_bucket_cap_mb",
    "ddp_find_unused_parameters",
    "disable_tqdm",
    "health_examples",
    "log_level",
    "logging_steps",
    "max_pass_tokens",
    "per_device_eval_batch_size",
    "report_to",
    "run_name",
    "save_steps",
    "save_total_limit",
)


def trainer_config(
    config_class: Any, name: str, defaults: Section, section: Section, num_processes: int
) -> Any:
    """The user's `section` over `defaults`."""
    has_gpu = torch.cuda.is_available()
    fields = {"use_cpu": not has_gpu, "bf16": has_gpu} | _DEFAULTS | defaults
    try:
        kinds = _field_types(config_class)
        refuse_unknown(section, kinds)
        for key in filter(section.get, _SET_ELSEWHERE):
            raise InputError(f"`{key}` has no place here: {_SET_ELSEWHERE[key]}")
        fields |= {key: _validated(key, value, kinds[key]) for key, value in section.items()}
        if global_size := fields.pop("global_batch_size", None):
            fields |= _split_batch(global_size, fields, num_processes)
        config = config_class(**fields)
        check_config(config)
        return config
    except Exception as error:  # Transformers raises several kinds for a bad value.
        raise InputError(f"settings of the {name} stage: {error}") from None


def deciding_fields(section: Section, num_processes: int) -> Section:
    """The fields whose change makes a stage's output stale. Of the batch, only its global size counts."""
    fields = {key: value for key, value in section.items() if key not in _WITHOUT_EFFECT_ON_WEIGHTS}
    per_device = fields.pop("per_device_train_batch_size", _DEFAULTS["per_device_train_batch_size"])
    accumulation = fields.pop("gradient_accumulation_steps", 1)
    return {"global_batch_size": int(per_device) * int(accumulation) * num_processes} | fields


def lora_config(lora: LoraRecipe | None) -> LoraConfig | None:
    return lora and LoraConfig(task_type="CAUSAL_LM", **lora.model_dump())


def _field_types(config_class: Any) -> dict[str, Any]:
    """Of the keys that a section may hold."""
    kinds = get_type_hints(config_class)
    for field in dataclasses.fields(config_class):
        if choices := field.metadata.get("choices"):
            kinds[field.name] = Literal[tuple(choices)]
    names = (field.name for field in dataclasses.fields(config_class))
    return {"global_batch_size": int} | {key: kinds[key] for key in names if key not in _SET_BY_THE_PIPELINE}


def _validated(key: str, value: Any, kind: Any) -> Any:
    """YAML reads `1e-4` as text, and `no` as false. One value may stand for a list of one."""
    if value is None:
        return None
    members = set(union_members(kind)) - {NoneType}
    if isinstance(value, bool) and bool not in members:
        value = "yes" if value else "no"
    if not isinstance(value, list) and all(get_origin(member) is list for member in members):
        value = [value]
    lenient = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    try:
        return TypeAdapter(kind, config=lenient).validate_python(value)
    except ValidationError as error:
        raise InputError(f"`{key}` is {value!r}: {error.errors()[0]['msg']}") from None


def _split_batch(global_size: int, fields: Section, num_processes: int) -> Section:
    """The largest device batch, up to the one asked for, that gives exactly the global batch."""
    if "gradient_accumulation_steps" in fields:
        raise InputError("give `global_batch_size` or `gradient_accumulation_steps`, not both")
    share, remainder = divmod(global_size, num_processes)
    if remainder or share < 1:
        raise InputError(f"a global batch of {global_size} does not divide among {num_processes} processes")
    largest = fields["per_device_train_batch_size"]
    size = max(size for size in range(1, largest + 1) if share % size == 0)
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": share // size}
