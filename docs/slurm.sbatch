#!/bin/bash
# Submit from the checkout, after: .venv/bin/python main.py mode=prepare experiment=owt_pretrain
#SBATCH --job-name=bd3lm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@600

status=0
srun .venv/bin/python main.py experiment=owt_pretrain trainer.num_nodes="$SLURM_NNODES" || status=$?

# 138 is 128 + SIGUSR1: time ran out and the step was saved. The job keeps its id, so it resumes.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
