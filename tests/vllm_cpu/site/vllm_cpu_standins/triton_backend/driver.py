from triton.backends import driver

from vllm_cpu_standins.triton_backend import inert

Driver = inert(driver.DriverBase)
