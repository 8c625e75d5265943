#!/bin/bash
# Builds docker/Dockerfile for the CPU with neither a container engine nor an image registry: mmdebstrap makes
# a Debian base, and buildah builds on it. Run it as root. pip's PIP_* variables reach the build, so point
# PIP_EXTRA_INDEX_URL or PIP_FIND_LINKS at PyTorch's CPU wheels, or the image gets the far larger CUDA ones.
set -euo pipefail
cd "$(dirname "$0")/.."
image=${1:-localhost/ambilm:cpu}
base=localhost/ambilm-base:bookworm

if ! buildah inspect --type image "$base" > /dev/null 2>&1; then
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    mmdebstrap --variant=apt bookworm "$scratch/base.tar"
    container=$(buildah from scratch)
    buildah add "$container" "$scratch/base.tar" /
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --rm "$container" "$base"
fi

options=(--build-arg "BASE=$base" --build-arg "EXTRAS=${EXTRAS-}")
for name in PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_CERT; do
    value=${!name-}
    if [[ -e $value ]]; then
        options+=(--volume "$(realpath "$value"):/mnt/$name:ro" --build-arg "$name=/mnt/$name")
    elif [[ -n $value ]]; then
        options+=(--build-arg "$name=$value")
    fi
done
buildah build --isolation chroot --network host --layers --pull-never "${options[@]}" \
    --file docker/Dockerfile --tag "$image" .
