# Every GPU holds the whole model. The fastest choice where that fits, as an 8B model under LoRA does.
#   accelerate launch --config_file recipes/accelerate/ddp.yaml -m latentgrm train qwen3_8b
# Precision, accumulation and clipping come from the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
