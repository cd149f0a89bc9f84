# Goes on from chat.yaml's run. Each pair prefers the order with its table first to the one that the model has learnt.
task: dpo
model: runs/demo-chat
data: examples/orders/pairs.jsonl
eval_fraction: 0.08
batch_size: 8
max_steps: 12
learning_rate: 1e-4
sft_weight: 1
eval_steps: 6
save_total_limit: 1
output_dir: runs/demo-dpo
