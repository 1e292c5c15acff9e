nproc: 2
lr: 0.01

model:
  _target_: torchvision.ops.MLP
  in_channels: 64
  hidden_channels: [128, 10]

# Fields of lockstep.Config. Add another with a plus: +trainer.ema=0.99
trainer:
  # Named after the settings, not the time, so that the same command resumes and a sweep skips what is done.
  run_dir: runs/hydra/lr=${lr},seed=${.seed}
  seed: 0
  epochs: 10
  batch_size: 64
  micro_batch_size: 32
