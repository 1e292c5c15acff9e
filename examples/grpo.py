"""Reinforcement learning with GRPO: a language model learns to use a given word. Needs `pip install transformers`.

    python grpo.py --nproc 2

The step samples a group of completions for each prompt, and moves the model towards those that beat their group.
Lockstep seeds each micro-batch, so the samples and the weights are the same on any number of processes.
For your own task, replace the prompts and `reward`.
"""

import argparse
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lockstep

WORDS = ["apple", "river", "horse", "window", "music", "garden", "winter", "bread", "island", "doctor", "fire", "book"]
GROUP = 8  # completions for each prompt
NEW_TOKENS = 4


def reward(word, completion):
    return float(word in completion)


def make_model(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    # The model that samples must be the one that is trained, so there is no dropout.
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def collate(tokenizer, words):
    prompts = tokenizer([f"Say {word} :" for word in words], padding=True, padding_side="left", return_tensors="pt")
    return {"ids": prompts.input_ids, "mask": prompts.attention_mask, "words": words}


def sample(tokenizer, model, batch, count):
    """Return `count` completions for each prompt, as tokens, and their rewards."""
    tokens = model.generate(
        batch["ids"],
        attention_mask=batch["mask"],
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        max_new_tokens=NEW_TOKENS,
        num_return_sequences=count,
        pad_token_id=tokenizer.pad_token_id,
    )
    completions = tokens[:, batch["ids"].shape[1] :]  # (prompts * count, new tokens)
    texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
    rewards = [reward(batch["words"][row // count], text) for row, text in enumerate(texts)]
    return completions, torch.tensor(rewards, device=tokens.device).view(-1, count)


def step(tokenizer, model, batch):
    completions, rewards = sample(tokenizer, model, batch, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)

    is_end = completions == tokenizer.eos_token_id
    is_sampled = is_end.cumsum(1) - is_end.long() == 0  # what follows the first end is padding
    ids = torch.cat([batch["ids"].repeat_interleave(GROUP, 0), completions], 1)
    mask = torch.cat([batch["mask"].repeat_interleave(GROUP, 0), is_sampled], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    kept = completions.shape[1] + 1
    logits = model(ids, attention_mask=mask, position_ids=positions, logits_to_keep=kept, use_cache=False).logits
    log_probs = logits[:, :-1].log_softmax(-1).gather(2, completions[..., None])[..., 0]
    mean_log_probs = ((log_probs * is_sampled).sum(1) / is_sampled.sum(1)).view(-1, GROUP)

    # Each sample is used for one update, so GRPO's ratio of probabilities is 1 and its clipping does nothing.
    return {"loss": -(advantages * mean_log_probs).mean(1), "reward": rewards.mean(1)}


def train(args):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    config = lockstep.Config(
        run_dir=args.run_dir,
        params={"model": args.model, "group": GROUP, "new_tokens": NEW_TOKENS},
        steps=args.steps,
        batch_size=6,  # prompts. A group stays in one micro-batch, as it belongs to one example
        micro_batch_size=2,
        clip_grad_norm=1.0,
        log_every=5,
        graphs=False,  # the reward is computed on the host
    )
    trainer = lockstep.Trainer(
        config,
        model=partial(make_model, args.model),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=args.lr),
        step=partial(step, tokenizer),
        train=WORDS,
        collate=partial(collate, tokenizer),
    )
    trainer.fit()

    # Each seed gives other samples, and the same ones on any number of processes.
    def try_once(model, batch):
        completions, rewards = sample(tokenizer, model, batch, 1)
        return {"text": tokenizer.batch_decode(completions, skip_special_tokens=True), "reward": rewards[:, 0]}

    tries = [trainer.predict(WORDS, try_once, seed=seed) for seed in range(4)]
    rewards = torch.stack([attempt["reward"] for attempt in tries])  # (tries, prompts)
    trainer.print(f"pass@1 {rewards.mean():.2f}, pass@4 {rewards.amax(0).mean():.2f}")
    trainer.print(f"Say {WORDS[0]} :", [attempt["text"][0] for attempt in tries])
    return [attempt["text"] for attempt in tries]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a language model, by its hub name or folder")
    parser.add_argument("--run-dir", default="runs/grpo")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--nproc", type=int, default=1)
    args = parser.parse_args(argv)
    return lockstep.launch(lambda: train(args), nproc=args.nproc)


if __name__ == "__main__":
    main()
