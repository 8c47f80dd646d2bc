# The Hugging Face Trainer. One callback makes it save when a node gets notice.
name: huggingface
run: >-
  train.py --model {model} --steps {steps} --save-every {save_every} --batch-size {batch_size}
  --length {length}
setup: pip install accelerate transformers
params:
  model: distilbert/distilgpt2
  steps: 200
  save_every: 50
  batch_size: 8   # over all GPUs; it must divide among them
  length: 128
resources:
  nodes: 1..2
checkpoint:
  dir: out
  pattern: checkpoint-*
  resume_args: --resume {checkpoint}
metric:
  name: eval_loss
  goal: min
