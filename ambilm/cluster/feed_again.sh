# shellcheck shell=bash
# A job that has added to the backlog ends by feeding it. Two feeders would queue a job twice, so any other
# is cancelled if it waits, and waited for if it runs.
feed_again() {  # FEEDER_RECORD FEEDER_NAME FEEDER_SCRIPT
    local id
    while id=$(grep -oPs -m 1 '"slurm_id": "\K[0-9]+' "$1") &&
        [[ $(squeue --noheader --jobs="$id" --name="$2" 2> /dev/null) ]]; do
        scancel --state=PENDING --quiet "$id"
        sleep 1
    done
    bash "$3"
}
