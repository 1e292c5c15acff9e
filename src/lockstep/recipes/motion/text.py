"""Captions as vectors, from a frozen Hugging Face encoder that never enters a model or a checkpoint."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep import InputError
from lockstep.recipes.motion.caching import build_once, cache_path, on_all_cores, one_thread, stamps

PROBE = "a person walks forward"
"""A run keeps the start of this caption's vector, to tell later whether its encoder is still the same."""
_BATCH = 64


def encode(encoder: str, captions: Sequence[str], most_tokens: int | None = None) -> np.ndarray:
    """Return a vector for each caption: CLIP's projected vector, or the mean of another encoder's last layer.

    It runs on the CPU, each batch on one thread, so the bits do not depend on the launch.
    """
    tokenizer, model = _load(encoder)
    limit = 34 if "clip" in model.config.model_type else min(128, tokenizer.model_max_length)
    if most_tokens:
        limit = most_tokens + tokenizer.num_special_tokens_to_add()
    limit = min(limit, getattr(model.config, "max_position_embeddings", None) or limit)
    tokens = tokenizer(list(captions), truncation=True, max_length=limit)["input_ids"]
    tokens = [ids or [tokenizer.eos_token_id or 0] for ids in tokens]
    # Batches of one length need no padding, which not every tokenizer has.
    by_length = defaultdict(list)
    for number, ids in enumerate(tokens):
        by_length[len(ids)].append(number)
    batches = [group[at : at + _BATCH] for group in by_length.values() for at in range(0, len(group), _BATCH)]

    def work(batch: list[int]) -> np.ndarray:
        torch.set_num_threads(1)  # OpenMP keeps this for each thread
        return _pooled(model, torch.tensor([tokens[number] for number in batch]))

    with one_thread():
        vectors = np.concatenate(list(on_all_cores(work, batches, "Encoding captions")))
    return vectors[np.argsort(np.concatenate(batches))]


class CaptionVectors:
    """The cached vectors of a split's captions. Clip i has rows `order[first[i] : first[i] + count[i]]` of `table`."""

    def __init__(self, encoder: str, captions: Sequence[Sequence[str]], most_tokens: int | None = None) -> None:
        unique = [PROBE, *sorted({text for texts in captions for text in texts} - {PROBE})]
        path = cache_path("captions", encoder, _version(encoder), most_tokens, unique).with_suffix(".npy")
        build_once(path, lambda temporary: np.save(temporary, encode(encoder, unique, most_tokens)))
        row = {text: number for number, text in enumerate(unique)}
        self.key = path.stem
        self.table: np.ndarray = np.load(path, mmap_mode="r")
        self.order = np.array([row[text] for texts in captions for text in texts])
        self.count = np.array([len(texts) for texts in captions])
        self.first = np.cumsum(self.count) - self.count

    def of_clips(self, clips: slice) -> np.ndarray:
        """Return the vector of each clip's first caption."""
        return self.table[self.order[self.first[clips]]]


def mean_and_std(tables: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return what to normalise caption vectors by.

    An encoder's vectors all point much the same way. Taking that off leaves what tells captions apart.
    """
    vectors = np.concatenate(tables)
    mean = vectors.mean(0, dtype=np.float64)
    spread = np.sqrt(np.mean([np.square(vector - mean).mean() for vector in vectors]))
    # A quarter of unit scale, so that the text does not drown the other tokens as its wide layer learns.
    return mean, np.full_like(mean, 4 * max(spread, 0.1 * np.sqrt(np.square(mean).mean()), 1e-6))


def is_clip(encoder: str) -> bool:
    """Return whether an encoder is a CLIP model. It must be known to load."""
    import transformers

    return "clip" in transformers.AutoConfig.from_pretrained(encoder, trust_remote_code=False).model_type


def _version(encoder: str) -> str:
    """Return what changes when the encoder does: its files' stamps, or the commit that was downloaded from the hub."""
    from huggingface_hub import try_to_load_from_cache

    if Path(encoder).is_dir():
        return stamps(sorted(Path(encoder).glob("*")))

    def commit() -> str:
        with suppress(ValueError):  # not a name that the hub could have
            found = try_to_load_from_cache(encoder, "config.json")
            if isinstance(found, str):
                return Path(found).parent.name
        return ""

    if not commit():
        _load(encoder)
    return commit()


def _load(encoder: str) -> tuple[Any, Any]:
    import transformers

    log = transformers.utils.logging
    verbosity = log.get_verbosity()
    bars = log.is_progress_bar_enabled()
    log.set_verbosity_error()  # else it lists every weight of the head that is not needed here
    log.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(encoder, trust_remote_code=False)
        projected = "CLIPTextModelWithProjection" in (config.architectures or ())
        kind: Any = transformers.CLIPTextModelWithProjection if projected else transformers.AutoModel
        with torch.random.fork_rng(devices=[]):
            model, loaded = kind.from_pretrained(encoder, config=config, output_loading_info=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(encoder, trust_remote_code=False)
    except Exception as error:  # the hub, the tokenizers and safetensors each have errors of their own
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"Cannot load the text encoder {encoder}: {cause}\n"
            "Give --text-encoder the name of a model on Hugging Face, or a folder that save_pretrained wrote."
        ) from None
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()
    _check_whole(encoder, tokenizer, model, loaded["missing_keys"])
    return tokenizer, (model.get_encoder() if config.is_encoder_decoder else model).float().eval()


def _check_whole(encoder: str, tokenizer: Any, model: Any, missing: Sequence[str]) -> None:
    # transformers makes up random weights, or an empty vocabulary, for what a folder lacks.
    absent = sorted(key for key in missing if not {"pooler", "decoder"} & set(key.split(".")))
    if absent or len(tokenizer) <= len(tokenizer.all_special_ids):
        lack = f"the weights {', '.join(absent[:3])}" if absent else "its tokenizer's files"
        raise InputError(
            f"The text encoder {encoder} lacks {lack}. Save both model and tokenizer with save_pretrained."
        )
    if model.main_input_name != "input_ids" and not hasattr(model, "get_text_features"):
        raise InputError(f"{encoder} does not read text. Give --text-encoder a text model, such as CLIP or BERT.")


@torch.no_grad()
def _pooled(model: Any, ids: torch.Tensor) -> np.ndarray:
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if hasattr(model, "get_text_features"):
        output = model.get_text_features(**inputs)
        return getattr(output, "pooler_output", output).numpy()
    output = model(**inputs)
    if model.config.model_type == "clip_text_model":
        return (output.text_embeds if "text_embeds" in output else output.pooler_output).numpy()
    return output.last_hidden_state.mean(1).numpy()
