# Every GPU holds the whole model; gradients and optimiser states are sharded. Needs `pip install deepspeed`.
#   accelerate launch --config_file recipes/accelerate/zero2.yaml -m latentgrm train qwen3_8b
# Precision, accumulation and clipping come from the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
