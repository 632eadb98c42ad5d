# Source this to run the official vLLM wheel on a CPU, as the tests do. Nothing is installed:
# `site/` holds stand-ins for the CPU kernels that the wheel lacks, and the metadata by which vLLM finds them.
_site="$(cd "$(dirname "${BASH_SOURCE[0]:-$0}")/site" && pwd)"
export PYTHONPATH="$_site${PYTHONPATH:+:$PYTHONPATH}"
unset _site

export VLLM_TARGET_DEVICE=cpu CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 VLLM_CPU_OMP_THREADS_BIND=nobind
export VLLM_CPU_CI_ENV=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1

# Each further process imports vLLM anew, which takes minutes without cached bytecode.
export VLLM_ENABLE_V1_MULTIPROCESSING=0
unset PYTHONDONTWRITEBYTECODE
