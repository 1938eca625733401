# For generate and chat. The layout is chosen from the link between the hosts.
model: Qwen/Qwen2.5-14B-Instruct
temperature: 0.7
top-p: 0.9
repetition-penalty: 1.1
max-tokens: 512
