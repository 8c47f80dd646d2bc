# A ResNet on a folder in ImageNet's layout. As it stands, it draws small pictures of its own.
# For ImageNet, name its folder on the nodes and set depth 50, width 64, size 224, epochs 90,
# batch_size 256 and workers 8.
name: resnet
run: >-
  train.py --folder {folder} --patterns {patterns} --depth {depth} --width {width} --size {size}
  --epochs {epochs} --batch-size {batch_size} --micro-batch-size {micro_batch_size} --lr {lr}
  --workers {workers}
setup: pip install pillow
params:
  folder: patterns        # or a path that holds train/CLASS/* and val/CLASS/*
  patterns: 1024          # how many pictures to draw
  depth: 18
  width: 16
  size: 32
  epochs: 10
  batch_size: 64          # over all GPUs, however many there are
  micro_batch_size: 64    # the most that one GPU takes at a time
  lr: 0.1
  workers: 0
resources:
  nodes: 1..2
metric:
  name: val_accuracy
  goal: max
