"""Another library's collator works as it is, though it holds a whole model and leads to lazy registries."""

import string
import sys

import pytest
import torch
from support import toys

from lockstep.data.seeds import KeptGenerators


def test_a_sentence_transformers_collator_trains_with_equal_bits_and_the_search_imports_nothing(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    import transformers
    from sentence_transformers.sentence_transformer.data_collator import SentenceTransformerDataCollator

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    config = transformers.DistilBertConfig(vocab_size=len(vocabulary), dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    transformers.DistilBertModel(config).save_pretrained(tmp_path / "tiny")
    (tmp_path / "tiny/vocab.txt").write_text("\n".join(vocabulary))

    def model():
        return library.SentenceTransformer(str(tmp_path / "tiny"), device="cpu", local_files_only=True).train()

    def step(model, batch):
        first, second = (
            model({name: batch[f"{column}_{name}"] for name in ("input_ids", "attention_mask")})["sentence_embedding"]
            for column in "ab"
        )
        return {"loss": (torch.cosine_similarity(first, second) - batch["label"]) ** 2}

    collate = SentenceTransformerDataCollator(model().preprocess)
    loaded = set(sys.modules)
    assert not KeptGenerators(collate)
    assert set(sys.modules) == loaded

    rows = [{"a": f"{x} " * (1 + n % 3), "b": f"{x} z", "label": n / 12} for n, x in enumerate("abcdefghijkl")]
    job = {"model": model, "step": step, "collate": collate, "train": rows, "val": None, "steps": 2}
    on_one = toys.fit(tmp_path / "one", 1, **job)
    assert toys.fit(tmp_path / "three", 3, **job)["weights_sha256"] == on_one["weights_sha256"]
