# Each rank runs behind a command of your own, here buildah on nodes without GPUs.
# The command must mount the working folder, the study's folder and the data at their own paths, and pass on
# the environment, signals and the exit code.
time: 12:00:00
nodes: 2
ranks_per_node: 1
container:
  runtime: command
  arguments: [docker/run-local.sh, localhost/ambilm:cpu]
