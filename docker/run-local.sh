#!/bin/bash
# Usage: run-local.sh IMAGE COMMAND...
# Runs COMMAND in an image of buildah's store, with no container engine. Run it as root. The command gets the
# working folder, runs as that folder's owner, and keeps the environment, so it can be a rank of a SLURM job.
set -euo pipefail
image=${1:?give an image and a command}
shift

# In a file, since arguments show in `ps` and the environment may hold keys.
variables=$(mktemp)
(unset HOME LD_LIBRARY_PATH PATH PYTHONHOME PYTHONPATH TMPDIR VIRTUAL_ENV && export -p) > "$variables"
owner=$(stat --format %u:%g .)
chown "$owner" "$variables"

trap 'rm -f "$variables" "${pid-}"; [[ -z ${container-} ]] || buildah rm "$container" > /dev/null' EXIT
trap : TERM USR1
container=$(buildah from --pull-never --name "ambilm-${variables##*.}" "$image")
# SLURM may signal this script alone, and buildah passes no USR1 on. So the command, which shares this PID
# namespace, leaves its id in a file, and is signalled directly.
pid=$(mktemp) && chown "$owner" "$pid"
pass_on() { [[ ! -s $pid ]] || kill -s "$1" "$(< "$pid")" 2> /dev/null || true; }
trap 'pass_on TERM' TERM
trap 'pass_on USR1' USR1
buildah run --isolation chroot --network host --uts host --pid host --user "$owner" --env HOME=/tmp \
    --volume "$variables:/mnt/variables:ro" --volume "$pid:/mnt/pid" --volume "$PWD:$PWD" --workingdir "$PWD" \
    "$container" -- bash -c 'source /mnt/variables && echo $$ > /mnt/pid && exec "$@"' bash "$@" <&0 &
# Only a shell that is in `wait` runs a trap at once, and the trap then ends that `wait`.
while kill -0 $! 2> /dev/null; do wait $! || true; done
wait $!
