# srun starts each rank in an enroot container. docs/guides/containers.md shows how to make the image.
partition: gpu
account: my-project
time: 04:00:00
nodes: {125m: 1, 355m: 1, 1.3b: 4, 2.7b: 8, 6.7b: 16}
gpus_per_node: 8
cpus_per_rank: 8
memory_gib: 79  # an 80 GB H100
peak_tflops: 989
directives:
  - --mem=0
container:
  runtime: pyxis
  image: /shared/images/ambilm.sqsh
  # The working folder, the study's folder and its data are mounted already.
  mounts: [/shared/models:/shared/models]
