# For serve, on 2 hosts of 8 GPUs. Each pair of ranks caches only its own requests.
model: deepseek-ai/DeepSeek-V3
served-model-name: deepseek-v3
tensor-parallel-size: 16
data-parallel-size: 8
enable-dp-attention: true
max-model-len: 32768
