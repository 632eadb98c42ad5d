# Weights, gradients and optimiser states are sharded layer by layer.
#   accelerate launch --config_file recipes/accelerate/fsdp2.yaml -m latentgrm train qwen3_8b
# Precision, accumulation, clipping and activation checkpointing come from the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_cpu_ram_efficient_loading: false  # Every process needs the whole model between stages.
