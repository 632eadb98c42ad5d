# Summaries of CNN/DailyMail, at the paper's settings for sampling, voting and DPO.
# accelerate launch -m latentgrm self-improve summaries
output_dir: runs/self_improve_summaries
model: Qwen/Qwen2.5-1.5B-Instruct
extract: boxed

data:
  train: abisee/cnn_dailymail:3.0.0
  split: validation
  test_split: test
  columns: prompt=article,reference=highlights
  max_train: 1000
  max_test: 1000
  template: "Summarise this article in a few sentences. Put the summary inside \\boxed{}.\n\n{prompt}"

sampling: {n: 64, temperature: 0.7, top_p: 0.9, max_tokens: 512, backend: vllm}

voting:
  encoder: princeton-nlp/unsup-simcse-bert-base-uncased
  min_cluster_size: 5
  min_samples: 3
  rejected_from: cluster

dpo:
  beta: 0.4
  learning_rate: 1.0e-6
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  num_train_epochs: 4
  per_device_train_batch_size: 4
