# For serve, on 2 hosts of 8 GPUs with InfiniBand.
model: deepseek-ai/DeepSeek-V3
served-model-name: deepseek-v3
tensor-parallel-size: 16
