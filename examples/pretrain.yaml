# Pretrains a small model on any text: onward train examples/pretrain.yaml --data tinyshakespeare.txt
model: examples/small-llama
from_scratch: true
tokenizer: bytes
eval_fraction: 0.03
max_length: 128
batch_tokens: 4096
max_train_tokens: 2e6
optimizer: muon
learning_rate: 5e-3
weight_decay: 0.1
lr_scheduler_type: wsd
decay_steps: 0.4
output_dir: runs/pretrain
