# Each rank runs under `apptainer exec --nv`. docs/guides/containers.md shows how to make the image.
partition: gpu
account: my-project
time: 2-00:00:00
nodes: {125m: 2, 355m: 2, 1.3b: 8, 2.7b: 16, 6.7b: 32}
gpus_per_node: 4
cpus_per_rank: 8
memory_gib: 79  # an 80 GB A100
peak_tflops: 312
directives:
  - --mem=0
setup:
  - module load apptainer
container:
  runtime: apptainer
  image: /shared/images/ambilm.sif
  # The working folder, the study's folder and its data are mounted already.
  mounts: [/shared/models:/shared/models]
