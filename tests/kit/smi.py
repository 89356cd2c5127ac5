"""A child that asks NVML, as nvidia-smi does. Prints each card's used MiB and its processes' ids."""

import json

import pynvml

pynvml.nvmlInit()
handles = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
cards = [
    {
        "used": pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used >> 20,
        "pids": [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)],
    }
    for handle in handles
]
print(json.dumps(cards))
