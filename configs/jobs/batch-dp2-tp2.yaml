# For batch, on 2 hosts of 2 GPUs: a replica on each.
model: Qwen/Qwen2.5-14B-Instruct
served-model-name: qwen
data-parallel-size: 2
tensor-parallel-size: 2
