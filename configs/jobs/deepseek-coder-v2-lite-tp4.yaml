# For serve, on one host of 4 GPUs. A context that does not fit is refused, and never cut.
model: deepseek-ai/DeepSeek-Coder-V2-Lite-Instruct
served-model-name: deepseek-coder
tensor-parallel-size: 4
dtype: float16
max-model-len: 163840
