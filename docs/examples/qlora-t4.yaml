# QLoRA on one T4, which has 16 GB and no bfloat16.
# To see whether it fits: jaxlora plan --config qlora-t4.yaml --gpu t4 --length 1024
model: Qwen/Qwen3-4B
quantize: nf4
dtype: float16
data: HuggingFaceH4/no_robots
split: train
eval_split: test[:200]
max_length: 1024
rank: 16
lr: 2e-4
schedule: cosine
warmup: 0.03
batch_size: 16
eval_every: 100
out: runs/qlora
