#!/bin/sh
# Traces one model on two ranks: unsharded, under FSDP in fp32, and under FSDP in mixed precision.
# Usage: examples/profile_modes.sh [FOLDER]
set -eu
out=${1:-runs/profile_modes}
mkdir -p "$out/model"

cat > "$out/model/config.json" <<'END'
{"model_type": "llama", "vocab_size": 260, "hidden_size": 384, "intermediate_size": 1024,
 "num_hidden_layers": 8, "num_attention_heads": 6, "max_position_embeddings": 256}
END
cp "$(dirname "$0")/../LICENSE" "$out/text.txt" # any text takes the same memory

trace() {
    onward profile --model "$out/model" --from-scratch --tokenizer bytes --data "$out/text.txt" \
        --max-length 256 --batch-size 4 --micro-batch-tokens 512 --activation-checkpointing none \
        --nproc-per-node 2 --parallel "$2" --precision "$3" --output-dir "$out/$1"
    cp "$out/$1/profile/memory_utilization.csv" "$out/$1.csv" # the report labels a curve with its file's name
}
trace ddp_fp32 ddp fp32
trace fsdp_fp32 fsdp fp32
trace fsdp_bf16 fsdp bf16

onward report --html "$out/report.html" "$out/ddp_fp32.csv" "$out/fsdp_fp32.csv" "$out/fsdp_bf16.csv"
