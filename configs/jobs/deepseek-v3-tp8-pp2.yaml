# For serve, on 2 hosts of 8 GPUs. Only one vector a token crosses between them.
model: deepseek-ai/DeepSeek-V3
served-model-name: deepseek-v3
tensor-parallel-size: 8
pipeline-parallel-size: 2
