#!/usr/bin/env bash
# Runs any Tandem command with a rank for each GPU of a Slurm allocation:
#
#   sbatch configs/jobs/tandem.sbatch serve --config configs/jobs/deepseek-v3-tp16.yaml
#
# Options before the script's name override these.
#SBATCH --job-name=tandem
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --mem=0
set -euo pipefail

# mpirun reads the allocation itself. Unlike srun, it needs no PMIx in Slurm that suits Open MPI's.
exec mpirun --bind-to none tandem "$@"
