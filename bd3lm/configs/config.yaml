# docs/configuration.md explains each key. Groups and experiments override this file.
defaults:
  - _self_
  - algo: bd3lm
  - process: masked
  - noise: auto
  - data: pydoc
  - sampling: bd3lm
  - optim: muon
  - trainer: default
  - model: micro
  - experiment: null
  - override hydra/job_logging: none

mode: train  # train, rl, sample, eval, embed, tradeoff, chat, serve, export, prepare, report
seed: 1
checkpoint: null  # A model folder, a run folder, a .ckpt file, a Hub id, or a glob or a list for several.
resume: null  # A run folder, whose settings are taken.
block_size: 4
strategy: auto  # auto, ddp, fsdp
then: []  # Modes to run on the model once it is trained: eval, sample, embed, tradeoff.
sweep_metric: val_nelbo  # What a job returns to a sweeper such as Optuna's.
imports: []  # Modules or .py files that define parts of your own.
callbacks: {}  # Add one as +callbacks.<name>._target_=...

algo:
  time_conditioning: auto  # On where the process is not masking.
  self_conditioning: false  # Give each pass what the pass before it predicted.

model:
  backbone: dit
  attn_backend: auto  # auto, sdpa, flex, flash, triton
  name_or_path: null
  shifted: auto  # Whether a token is predicted from the position before.
  chat: auto  # Whether a checkpoint takes its prompts through the chat template.
  router_loss_weight: null  # For a mixture of experts. By default it is the model's own.
  lora:
    rank: 0
    alpha: null  # Twice the rank.
    noisy_only: false  # Train only a drafter for the frozen model.

data:
  train: null
  weights: null  # For each entry of data.train, its share of the training tokens.
  valid: null  # Also named sets, as in {news: a.jsonl, code: b.jsonl}.
  valid_fraction: 0.03
  keep_overlap: false  # Train on the documents of data.valid too, where data.train has them.
  text_field: text
  prompt_field: null
  response_field: null
  split_on: auto  # auto, file, blank_line, line, marker
  marker: <|endoftext|>
  parse_special: false
  check_ids: true  # Refuse token ids that seem to be another tokenizer's.
  encoding: null
  tokenizer: bpe  # bpe, bytes, chars, a Hub id or a folder
  vocab_size: 2048  # Of bpe.
  bos_as_eos: false
  packing: auto  # documents; wrap for MDLM
  separator: true
  row_specials: auto
  cache_dir: null

loader:
  batch_size: 16
  global_batch_size: null  # batch_size on each rank.
  eval_batch_size: ${.batch_size}
  num_workers: auto  # 2 on a GPU, 0 on a CPU.

lr_scheduler:
  warmup_steps: 40
  decay_fraction: 0.4

training:
  ema: 0.9999  # 0 turns it off.
  compile: auto
  activation_checkpointing: false
  prompt_dropout: 0.0  # For sampling.guidance.
  target_cache_gb: auto  # For a drafter: disk space for the target's states. 16 on a CPU, 0 on a GPU.
  time_budget: null  # Seconds. It sets the number of steps, within any trainer.max_steps that you give.
  flops_budget: null  # The same, for the FLOPs of the run.
  block_size_schedule: null  # Pairs of a step and a block size, as in [[0,4],[500,16]].

validation:
  num_draws: 2
  num_samples: 2

checkpointing:
  every_n_steps: 250
  keep_every_n_steps: null  # Keeps checkpoints/step-<n>/.
  monitor: auto  # The figure that chooses best.ckpt, such as val_reward.

logging:
  tensorboard: true
  wandb_project: null

eval:
  estimator: mc  # mc, exact, orders, path
  num_draws: 8
  num_orders: 8
  judge: null
  mauve: false
  reward: null  # As rl.reward. It scores answers to the held-out prompts.
  reward_weights: null
  regex: null

tradeoff:
  samplers: null  # All that can serve the model. Or some of them, as in [confidence,editing].
  levels: null  # Their thresholds, steps or drafts, in place of the usual few.

embed:
  pooling: mean  # mean, first

rl:
  reward: exact_match  # exact_match, number, math, regex, a function of your own, or a list of them.
  reward_weights: null
  regex: null
  estimator: trace  # trace; or the biased elbo, one_step
  group_size: 8
  kl: 0.01
  updates: 1  # Optimiser steps on each batch of rollouts.
  clip: 0.2

chat:
  system: null

serve:
  host: 127.0.0.1  # Any other needs a key in BD3LM_API_KEY.
  port: 8000
  model_name: null  # What clients call the model. By default it is the checkpoint's name.
  max_body_bytes: 1000000
  max_prompt_tokens: 4096
  max_new_tokens: 1024
  max_choices: 16  # n, times the number of prompts.
  max_queue: 256  # Choices that wait for a place in the batch.

export:
  format: transformers  # transformers, sdar, nemotron, bd3lm, dflash
  dtype: float32  # float32, bfloat16
  keep_diffusion: false  # Export a converted joint model with its code, and not as a plain causal LM.

report:
  runs: outputs
  metric: null
  x: null  # A key, a figure, or step, train_tokens or train_flops.
  group_by: null  # Keys whose runs form one line of a plot.

hydra:
  output_subdir: null  # We write .hydra/ ourselves, so that a refused command leaves it alone.
  job:
    name: bd3lm
    chdir: false
  run:
    dir: outputs/${run_name:${mode}}
  sweep:
    dir: outputs/${run_name:${oc.select:mode,sweep}}
  hydra_logging:  # In a sweep, libraries would log each HTTP request.
    root: {level: WARNING}
    loggers: {hydra: {level: INFO}, hydra_plugins: {level: INFO}}
  help:
    app_name: bd3lm
    header: "bd3lm trains, samples and evaluates block-diffusion language models.\n"
    footer: "Add -m to sweep over comma-separated values.\n"
