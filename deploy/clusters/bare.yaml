# Ranks run on the nodes themselves, in the Python environment that you submit from.
partition: gpu
account: my-project
time: 24:00:00
nodes: {125m: 1, 355m: 1, 1.3b: 4, 2.7b: 8, 6.7b: 16}  # or one number for all sizes
gpus_per_node: 8
cpus_per_rank: 8
memory_gib: 79  # an 80 GB H100
peak_tflops: 989
directives:
  - --mem=0  # all of each node's memory
setup:
  - module load cuda
