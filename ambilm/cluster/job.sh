# shellcheck shell=bash
# Every sbatch script starts with these functions.

# Note how this attempt ends, and requeue the job if another attempt could end better.
supervise() {  # EXITS_FILE STALLS_FILE PROGRESS_FILE MOST_STOPS MOST_CRASHES
    ambilm_exits=$1 ambilm_stalls=$2 ambilm_progress=$3 ambilm_most_stops=$4 ambilm_most_crashes=$5
    ambilm_progress_before=$(checksum_of_progress)
    trap finish_attempt EXIT
    trap : TERM  # Outlive the ranks, which save when they get it.
}

checksum_of_progress() {
    cksum "$ambilm_progress" 2> /dev/null || true
}

finish_attempt() {
    local code=$?
    set +e
    echo "$code" >> "$ambilm_exits"
    if [[ $(checksum_of_progress) != "$ambilm_progress_before" ]]; then
        : > "$ambilm_stalls"
    fi
    echo "$code" >> "$ambilm_stalls"
    # A job that was cancelled, or that SLURM is requeueing already, is no longer RUNNING.
    if deserves_another_attempt "$code" &&
        [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
    exit "$code"
}

deserves_another_attempt() {  # EXIT_CODE
    case $1 in
        0 | 2 | 3)  # It is done, it met a mistake, or it diverged. Another attempt would end alike.
            return 1 ;;
        75)  # It saved and stopped, as it does before the time limit.
            (($(wc -l < "$ambilm_stalls") < ambilm_most_stops)) ;;
        *)
            (($(tail -n "$ambilm_most_crashes" "$ambilm_stalls" | grep -cvx 75) < ambilm_most_crashes)) ;;
    esac
}

# Tell the ranks where to meet.
export_rendezvous() {
    MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
    export SLURM_EXPORT_ENV=ALL  # Under SBATCH_EXPORT=NONE the ranks would get none of these variables.
}
