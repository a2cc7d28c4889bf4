#!/bin/sh
# Asks whether each node can feed its GPUs: sbatch examples/bench.sbatch s3://bucket/train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=5

# Give it your batch size and the time of your step. Later options win.
# Each task has a file in this shared directory, because srun mixes the nodes' long lines.
# Some versions of srun do not take --cpus-per-task from sbatch.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --output="bench-%j-%t.out" --error="bench-%j-%t.err" \
    shmstream bench --device cuda --batch-size 32 --step-ms 100 "$@" &&
    cat "bench-$SLURM_JOB_ID"-*.out
