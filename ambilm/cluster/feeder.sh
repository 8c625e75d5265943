# shellcheck shell=bash
# The feeder gives SLURM as many jobs of the backlog as there is room for, and then queues itself again.
# It is all bash, because where ambilm lives in a container, that container has no sbatch.
# A JOB below is RUN/TASK. Each entry of the backlog is one call of after_success or after_any.

id_of() {  # RECORD...
    grep -hoPs -m 1 '"slurm_id": "\K[0-9]+' "$@"
}

is_queued() {  # ID
    [[ $1 ]] && grep -qx "$1" <<< "$queued"
}

submit() {  # JOB OPTION...
    local id
    id=$(sbatch --parsable "${@:2}" "$1.sbatch") || return
    id=${id##*[[:space:]]}
    id=${id%;*}
    queued+=$'\n'$id
    sed -E "0,/\"slurm_id\": [^,]*/s//\"slurm_id\": \"$id\"/" "$1.json" > "$1.draft" && mv "$1.draft" "$1.json"
}

# Queue a job to follow those that it needs. It is dropped if one of them has failed.
after_success() {  # JOB 'NEEDED...' OPTION...
    local ids="" need id
    for need in $2; do
        id=$(id_of "$need.json")
        if is_queued "$id"; then
            ids+=:$id
        elif [[ $(tail -n 1 "$need.exits") != 0 ]]; then
            return 0
        fi
    done
    submit "$1" ${ids:+"--dependency=afterok$ids" --kill-on-invalid-dep=yes} "${@:3}"
}

# Queue a job to follow those of the runs whose names start with PREFIX, however they end.
after_any() {  # PREFIX JOB OPTION...
    local ids="" id
    for id in $(id_of "./$1"*/*.json); do
        if is_queued "$id"; then ids+=:$id; fi
    done
    submit "$2" ${ids:+"--dependency=afterany$ids"} "${@:3}"
}

# What SLURM told this job of itself would leak into the jobs that it submits.
forget_own_job() {
    local name
    for name in "${!SLURM_@}" "${!SQUEUE_@}"; do
        [[ $name == SLURM_CONF || $name == SLURM_CLUSTERS || $name == SLURM_JWT ]] || unset "$name"
    done
    [[ -z ${SLURMD_NODENAME-} ]] || unset CUDA_VISIBLE_DEVICES
}

queue_next_feeder() {  # OPTION...
    local any="" id pause
    for id in $queued; do any+="?afterany:$id"; done
    [[ $any ]] || return 1  # The queue is empty, so waiting would not help.
    for pause in 0 ${SLURMD_NODENAME:+5 30 120}; do  # Only a job can wait for a busy controller.
        sleep "$pause"
        submit .study/feeder "--dependency=${any#?}" "$@" && return
    done
    return 1
}

feed() {  # JOBS_FOLDER SLURM_FOLDER LIMIT OPTION...
    local pause entry
    set -u
    cd "$1" || return
    PATH=$2:$PATH
    forget_own_job
    for pause in 5 30 120 300 give-up; do
        queued=$(squeue --noheader --array --user="$(id -un)" --format=%A) && break
        [[ $pause != give-up ]] || return 1
        sleep "$pause"
    done
    queued=$(grep -vx "$(id_of .study/feeder.json)" <<< "$queued")
    for entry in .study/backlog/*; do
        [[ -e $entry ]] || return 0
        # Two places stay free: one for a feeder that runs, and one for the next, which it queues.
        # shellcheck source=/dev/null
        if (($(grep -c . <<< "$queued") + 2 >= $3)) || ! source "$entry"; then
            queue_next_feeder "${@:4}"
            return
        fi
        rm "$entry"
    done
}
