#!/bin/bash
# One node: the learner is sharded over GPUs 0 to 3, and four vLLM workers have one of the others each.
# This has not been run on a real cluster.
#SBATCH --nodes=1 --gpus-per-node=8 --cpus-per-task=64 --mem=0 --time=24:00:00
#SBATCH --requeue --signal=B:TERM@600

# Each rank gets SIGTERM through torchrun and saves. run.resume lets a requeued job go on.
exec torchrun --standalone --nproc-per-node 4 sota-implementations/grpo/grpo-async.py gsm8k \
    model.name=Qwen/Qwen2.5-7B-Instruct model.precision=bf16 model.activation_checkpointing=true \
    rollout.backend=vllm rollout.prompts=64 rollout.max_new_tokens=1024 train.lr=1e-6 train.steps=500 \
    max_staleness=2 workers.count=4 "workers.gpus=[4,5,6,7]" workers.weights_dir=/dev/shm \
    run.dir="runs/job-$SLURM_JOB_ID" run.resume=true
