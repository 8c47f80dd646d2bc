# Lightning. One callback makes it save when a node gets notice.
name: lightning
run: train.py --steps {steps} --save-every {save_every} --pace {pace}
setup: pip install lightning
env: {OMP_NUM_THREADS: "1"}   # the model is too small for more
params:
  steps: 600
  save_every: 50
  pace: 0.03   # seconds a step, so that there is time to try `etrain preempt`
resources:
  nodes: 1..2
checkpoint:
  dir: out
  pattern: last.ckpt
  resume_args: --resume {checkpoint}
metric:
  name: val_loss
  goal: min
