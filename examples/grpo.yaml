# Improves a model that is only sometimes right, from a reward alone. First make that model:
#   onward train examples/chat.yaml --max-steps 3 --batch-size 16 --lr-scheduler-type constant --warmup-steps 0 --output-dir runs/demo-start
task: grpo
model: runs/demo-start
data: examples/orders/train.jsonl
eval_data: examples/orders/held_out.jsonl
reward_funcs: examples/order_rewards.py:right_fields
batch_size: 4
max_completion_length: 24
max_steps: 30
learning_rate: 2e-5
eval_steps: 15
save_total_limit: 1
output_dir: runs/demo-grpo
