#!/bin/bash
# sbatch examples/slurm.sh RUN_DIR train.py [ARGUMENTS...]
# Trains on two nodes, saves five minutes before the time limit, and queues itself again.
# RUN_DIR is the folder or the URL that the script trains into. With sbatch --array, a %a in it or
# in the arguments stands for the element's index.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

job=$SLURM_JOB_ID
if [[ -n $SLURM_ARRAY_TASK_ID ]]; then
    # One element has the array's own id, which would stand for all of them.
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    set -- "${@//%a/$SLURM_ARRAY_TASK_ID}"
fi
run_dir=$1
shift

status() { onward status "$run_dir" --json 2>/dev/null; }
step() { status | grep -o '"step": [0-9]*' | head -n 1; }
step_before=$(step)

srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" python "$@"
code=$?

# The run knows why it ended. A job that got nowhere in its time would come back for ever.
if [[ $(status) == *'"state": "interrupted", "detail": "SIGUSR1"'* && $(step) != "$step_before" ]]; then
    exec scontrol requeue "$job"
fi
# A fit requeues itself when it is preempted. This is for a script that was still starting.
if [[ $code != 0 && $(scontrol show job "$job") == *JobState=RUNNING*PreemptTime=[0-9]* ]]; then
    exec scontrol requeue "$job"
fi
exit $code
