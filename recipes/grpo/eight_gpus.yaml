# Fields of TRL's GRPOConfig, and the policy. Six ranks x 4 rows x 8 steps are 24 groups of 8.
model: Qwen/Qwen2.5-1.5B-Instruct
output_dir: runs/grpo
bf16: true
learning_rate: 1.0e-6
num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
max_completion_length: 1024
use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.3
logging_steps: 1
save_steps: 50
save_total_limit: 2
