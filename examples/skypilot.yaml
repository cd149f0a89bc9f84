# Two spot machines of eight GPUs, which share nothing but a bucket. From a clone of onward that also holds job.yaml:
#   sky jobs launch examples/skypilot.yaml --secret AWS_ACCESS_KEY_ID --secret AWS_SECRET_ACCESS_KEY
name: onward
workdir: .
num_nodes: 2

resources:
  accelerators: H100:8
  use_spot: true
  disk_size: 1000 # GB, for the model, the tokens and two checkpoints more than save_total_limit
  job_recovery:
    # Stopped and saved, or an outage. These restarts have no bound, so cancel a job whose outage never passes.
    recover_on_exit_codes: [75]

envs:
  REMOTE_DIR: s3://YOUR_BUCKET/runs/onward # the same after each recovery
  AWS_REGION: us-east-1

secrets:
  AWS_ACCESS_KEY_ID: null
  AWS_SECRET_ACCESS_KEY: null

setup: |
  uv venv --python 3.12 ~/onward-venv
  uv pip install --python ~/onward-venv ".[remote]"

run: |
  source ~/onward-venv/bin/activate
  # A spot machine may go with too little warning for an upload, so save_minutes bounds what is lost.
  exec onward train job.yaml \
    --output-dir ~/run --remote-dir "$REMOTE_DIR" --save-minutes 5 \
    --nnodes "$SKYPILOT_NUM_NODES" --nproc-per-node "$SKYPILOT_NUM_GPUS_PER_NODE" \
    --node-rank "$SKYPILOT_NODE_RANK" --rdzv-endpoint "$(head -n 1 <<<"$SKYPILOT_NODE_IPS"):29400"
