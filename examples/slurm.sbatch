#!/bin/bash
# Saves before the time limit and requeues itself, until the run is complete:  sbatch slurm.sbatch job.yaml
# The config's output_dir must be on a file system that all machines share.
#SBATCH --job-name=onward
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
# Five minutes before the limit, to onward and not to this shell. Allow for one micro-batch and one save.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Exit 75 also follows an outage, which may never end. Raise this for a run that needs more launches.
most_requeues=50

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# scancel and preemption send SIGTERM to this shell too. If it died, Slurm would kill onward in its save.
terminated=false
trap 'terminated=true' TERM

# One launcher on each machine. Those that finish first must not end the one that is still writing the logs.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 \
    onward train "$1" --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 8 --rdzv-endpoint "$first:29400"
code=$?

# 75 is "run it again". After a failure (1) or bad input (2), a person should look first.
# A cancelled job stays cancelled, and Slurm itself requeues a preempted one.
if [ "$code" -eq 75 ] && ! $terminated; then
    if [ "${SLURM_RESTART_COUNT:-0}" -lt "$most_requeues" ]; then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Not requeued: this job has been restarted $SLURM_RESTART_COUNT times." >&2
    fi
fi
exit "$code"
