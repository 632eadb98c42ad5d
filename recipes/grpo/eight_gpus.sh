#!/usr/bin/env bash
# GPUs 0-5 train the policy, each beside TRL's own vLLM engine. GPUs 6 and 7 serve the judge.
#
#     recipes/grpo/eight_gpus.sh JUDGE PROMPTS [--key value ...]
set -euo pipefail
judge=${1:?the folder of a judge} prompts=${2:?a file of prompts and rubrics}
shift 2
here=$(dirname "$0") port=${JUDGE_PORT:-8100}
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1

if curl --silent --noproxy '*' --output /dev/null "http://127.0.0.1:$port/health"; then
  echo "Port $port is in use. Set JUDGE_PORT." >&2
  exit 1
fi
CUDA_VISIBLE_DEVICES=6,7 latentgrm serve "$judge" --port "$port" --data-parallel-size 2 &
server=$!
trap 'kill $server 2>/dev/null' EXIT
until curl --silent --fail --noproxy '*' "http://127.0.0.1:$port/health"; do
  kill -0 $server
  sleep 5
done

CUDA_VISIBLE_DEVICES=0,1,2,3,4,5 accelerate launch --multi_gpu --num_processes 6 "$here/train.py" \
  --config "$here/eight_gpus.yaml" --judge "http://127.0.0.1:$port" --prompts "$prompts" "$@"
