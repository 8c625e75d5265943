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

trap 'rm "$variables"; [[ -z ${container-} ]] || buildah rm "$container" > /dev/null' EXIT
trap : TERM USR1  # SLURM signals every process of a rank, and only the command should react
container=$(buildah from --pull-never --name "ambilm-${variables##*.}" "$image")
buildah run --isolation chroot --network host --uts host --user "$owner" --env HOME=/tmp \
    --volume "$variables:/mnt/variables:ro" --volume "$PWD:$PWD" --workingdir "$PWD" \
    "$container" -- bash -c 'source /mnt/variables && exec "$@"' bash "$@"
