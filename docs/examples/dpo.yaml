# DPO on pairs of conversations. The reference policy is the base, so no second model is loaded.
model: Qwen/Qwen2.5-1.5B-Instruct
objective: dpo
beta: 0.1
data: trl-lib/ultrafeedback_binarized
split: train[:10000]
eval_split: test[:500]
max_length: 1024
lr: 2e-5
schedule: cosine
warmup: 0.1
batch_size: 32
eval_every: 100
out: runs/dpo
