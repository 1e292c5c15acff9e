"""Tunes a language model with LoRA. Needs `pip install transformers peft`.

    python lora.py --text my_book.txt --nproc 2
    lockstep export runs/lora --format hf --out adapter

The frozen model is stored once, and each checkpoint holds only the adapter and its optimizer state.
`peft.PeftModel.from_pretrained(base_model, "adapter")` loads the export.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import lockstep

LENGTH = 32


def step(model, batch):
    (tokens,) = batch
    return {"loss": model(input_ids=tokens, labels=tokens, use_cache=False).loss}


def train(args):
    # With no file, the text is the language reference that comes with Python.
    text = args.text.read_text("utf-8-sig") if args.text else topics["compound"][:16_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    rows = tokens.unfold(0, LENGTH, LENGTH)
    held_out = torch.arange(len(rows)) % 20 == 0
    adapter = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True)
    config = lockstep.Config(
        run_dir=args.run_dir,
        steps=args.steps,
        batch_size=6,
        micro_batch_size=2,
        scheduler_interval="step",
        clip_grad_norm=1.0,
        checkpoint_every=args.save_every,
    )
    return lockstep.Trainer(
        config,
        model=lambda: get_peft_model(AutoModelForCausalLM.from_pretrained(args.model).train(), adapter),
        optimizer=lambda model: torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3),
        scheduler=lambda optimizer: get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps),
        step=step,
        train=lockstep.Tensors(rows[~held_out]),
        val=lockstep.Tensors(rows[held_out]),
    ).fit()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by its hub name or folder")
    parser.add_argument("--text", type=Path, help="a file of plain text")
    parser.add_argument("--run-dir", default="runs/lora")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--nproc", type=int, default=1)
    args = parser.parse_args(argv)
    return lockstep.launch(lambda: train(args), nproc=args.nproc)


if __name__ == "__main__":
    main()
