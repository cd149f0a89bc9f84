# The same orders, learnt from scratch and byte by byte. Nothing is downloaded.
model: examples/small-llama
from_scratch: true
tokenizer: bytes
chat_template: examples/orders/plain.jinja
data: examples/orders/train.jsonl
eval_data: examples/orders/held_out.jsonl
batch_size: 8
max_steps: 600
optimizer: muon
learning_rate: 3e-3
output_dir: runs/demo-offline
