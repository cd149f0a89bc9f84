# Teaches a small chat model to turn café orders into JSON. The orders were made from six templates.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/orders/train.jsonl
eval_data: examples/orders/held_out.jsonl
batch_size: 8
max_steps: 20
learning_rate: 1e-4
eval_steps: 10
save_total_limit: 1
output_dir: runs/demo-chat
