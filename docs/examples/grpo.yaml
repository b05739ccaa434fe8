# GRPO on sums in words. An answer earns 1 if its last number is the right one.
model: Qwen/Qwen2.5-1.5B-Instruct
objective: grpo
reward: last_number
data: openai/gsm8k
subset: main
eval_split: test[:200]
system: Think step by step, and end with the answer as a number.
generations: 8
max_new_tokens: 384
batch_size: 8  # Prompts in an update.
lr: 1e-5
steps: 300
eval_every: 50
best_metric: reward
out: runs/grpo
