"""Fine-tunes a Hugging Face masked language model on lines of different lengths. Needs `pip install transformers`.

    python huggingface_text.py --text my_lines.txt --nproc 2

Each micro-batch is padded to its own longest line, and has its own number of masked tokens. Lockstep weights the
model's loss by that number, so every token counts once, however the batch is cut. `Weighted` does that for accuracy.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

import lockstep

NOT_MASKED = -100


def step(model, batch):
    labels = batch["labels"]
    output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels)
    masked = (labels != NOT_MASKED).sum()
    correct = (output.logits.argmax(-1) == labels).sum()
    return {"loss": output.loss, "accuracy": lockstep.Weighted(correct, masked)}


def read_lines(path):
    # With no file, the text is the language reference that comes with Python.
    lines = path.read_text("utf-8-sig").splitlines() if path else topics["specialnames"].split("\n\n")
    return [" ".join(line.split()) for line in lines if line.strip()]


def train(args):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    examples = [dict(tokenizer(line, truncation=True, max_length=64)) for line in read_lines(args.text)]
    # The collator draws its masks from torch's generator, which Lockstep seeds. Padding to a multiple of 16 leaves
    # four shapes, so a GPU replays each as a CUDA graph.
    collator = DataCollatorForLanguageModeling(tokenizer, pad_to_multiple_of=16)
    return lockstep.Trainer(
        lockstep.Config(run_dir=args.run_dir, steps=args.steps, batch_size=16, micro_batch_size=4, clip_grad_norm=1.0),
        # from_pretrained() leaves the model in eval mode, with its dropout off.
        model=lambda: AutoModelForMaskedLM.from_pretrained(args.model).train(),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True),
        step=step,
        train=[example for number, example in enumerate(examples) if number % 10],
        val=examples[::10],
        collate=collator,
    ).fit()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a file with one example a line")
    parser.add_argument("--run-dir", default="runs/text")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--nproc", type=int, default=1)
    args = parser.parse_args(argv)
    return lockstep.launch(lambda: train(args), nproc=args.nproc)


if __name__ == "__main__":
    main()
