# Questions about images. The vision tower stays frozen.
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: trl-lib/llava-instruct-mix
split: train[:5000]
eval_split: train[-200:]
max_image_tokens: 320
lr: 2e-4
batch_size: 16
eval_every: 100
out: runs/images
