from triton.backends import compiler

from vllm_cpu_standins.triton_backend import inert

Backend = inert(compiler.BaseBackend)
