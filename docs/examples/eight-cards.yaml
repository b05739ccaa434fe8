# A base that is too large for one card, divided among eight. Leave out shard if it fits on each.
model: Qwen/Qwen3-32B
devices: 8
shard: true
data: trl-lib/Capybara
eval_split: test
max_length: 4096
rank: 32
lr: 1e-4
schedule: cosine
warmup: 0.03
batch_size: 64  # Over all the cards.
eval_every: 50
report_to: tensorboard
out: runs/eight-cards
