"""Trainers of transformers and TRL, as their users write them, with tiny models and a tokenizer that needs no hub."""

import random

import datasets
import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers
import trl

WORDS = ["<pad>", "<eos>", "<unk>", *"abcdefghijklmnopqrstu"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}

# An epoch of 15 samples has three steps, and the last has a short accumulation and a short micro-batch.
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "per_device_eval_batch_size": 2,
    "max_steps": 4,
    "learning_rate": 3e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
    "weight_decay": 0.1,
    "adam_epsilon": 1e-5,  # or Adam would blow up the rounding errors of gradients that are zero by symmetry
    "max_grad_norm": 0.5,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "bf16": False,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def text(draw):
    return " " + " ".join(draw.choices(WORDS[3:], k=draw.randint(1, 6)))


def ids(draw):
    return [WORDS.index(word) for word in text(draw).split()] + [draw.randint(3, 5)]


def splits(row, kind=datasets.Dataset.from_list, size=15):
    draw = random.Random(0)
    rows = [row(draw) for _ in range(size + 7)]
    return {"train_dataset": kind(rows[:size]), "eval_dataset": kind(rows[size:]), "processing_class": tokenizer()}


def llama(kind=transformers.LlamaForCausalLM, **settings):
    torch.manual_seed(0)
    return kind(transformers.LlamaConfig(**SIZES, **settings))


def bert(dropout=0.0):
    torch.manual_seed(0)
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, **rates, num_labels=3))


def labelled(draw):
    return {"input_ids": ids(draw), "label": draw.randrange(3)}


def scores_of_all_rows(prediction):
    logits, labels = prediction
    return {"accuracy": (logits.argmax(1) == labels).mean(), "spread": logits.std(), "rows": len(labels)}


def classifier(folder, kind=transformers.Trainer, model=bert, callbacks=None, size=15, **arguments):
    args = transformers.TrainingArguments(folder, **ARGUMENTS | arguments)
    data = splits(labelled, list, size)
    return kind(model(), args, **data, compute_metrics=scores_of_all_rows, callbacks=callbacks)


class WeightedClasses(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 2.0, 5.0], device=labels.device))
        return (loss, outputs) if return_outputs else loss


def with_compute_loss(folder, **arguments):
    return classifier(folder, WeightedClasses, lambda: peft.get_peft_model(bert(), lora("SEQ_CLS")), **arguments)


def language_model(folder, callbacks=None, **arguments):
    data = splits(lambda draw: {"input_ids": ids(draw)})
    collator = transformers.DataCollatorForLanguageModeling(data["processing_class"], mlm=False)
    args = transformers.TrainingArguments(folder, **ARGUMENTS | arguments)
    return transformers.Trainer(llama(), args, collator, **data, callbacks=callbacks)


def seq2seq(folder, **arguments):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    )
    generation = {"predict_with_generate": True, "generation_max_length": 3}
    args = transformers.Seq2SeqTrainingArguments(folder, **ARGUMENTS | generation | arguments)
    data = splits(lambda draw: {"input_ids": ids(draw), "labels": ids(draw)})
    collator = transformers.DataCollatorForSeq2Seq(data["processing_class"], model)

    def scores(prediction):
        return {"generated": prediction.predictions.sum(), "labels": prediction.label_ids.sum()}

    return transformers.Seq2SeqTrainer(model, args, collator, **data, compute_metrics=scores)


def lora(task="CAUSAL_LM"):
    return peft.LoraConfig(r=2, task_type=task)


def sft(folder, model=llama, peft_config=None, size=15, **arguments):
    data = splits(lambda draw: {"prompt": text(draw), "completion": text(draw)}, size=size)
    return trl.SFTTrainer(model(), trl.SFTConfig(folder, **ARGUMENTS | arguments), **data, peft_config=peft_config)


def sft_packed_lora(folder, **arguments):
    return sft_lora(folder, size=24, packing=True, max_length=14, **arguments)


def sft_lora(folder, **arguments):
    return sft(folder, peft_config=lora(), **arguments)


def pair(draw):
    return {"prompt": text(draw), "chosen": text(draw), "rejected": text(draw)}


def dpo(folder, **arguments):
    args = trl.DPOConfig(folder, **ARGUMENTS | {"sync_ref_model": True, "ref_model_sync_steps": 2} | arguments)
    return trl.DPOTrainer(llama(), llama(), args, **splits(pair))


def dpo_lora(folder, **arguments):
    args = trl.DPOConfig(folder, **ARGUMENTS | arguments)
    return trl.DPOTrainer(llama(), args=args, **splits(pair), peft_config=lora())


def reward(folder, **arguments):
    model = llama(transformers.LlamaForSequenceClassification, num_labels=1)
    args = trl.RewardConfig(folder, **ARGUMENTS | arguments)
    return trl.RewardTrainer(model, args, **splits(pair), peft_config=lora("SEQ_CLS"))


TRAINERS = [with_compute_loss, seq2seq, sft, sft_packed_lora, dpo, reward]
