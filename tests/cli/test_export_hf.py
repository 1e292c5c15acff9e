"""`lockstep export --format hf`. The expected outputs are the live model's, and the loaders are the libraries' own."""

import json
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import toys
from support.cli import assert_refused, contents, lockstep_here, succeeded
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

import lockstep

IDS = torch.randint(40, (12, 6), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    gpt().save_pretrained(folder)
    return folder


def gpt():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0))


def experts():
    sizes = {"intermediate_size": 8, "num_key_value_heads": 2, "num_local_experts": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **sizes))


def trainer_for(make, inputs=IDS, **options):
    def step(model, batch):
        return {"loss": model(batch[0])[0].float().square().flatten(1).mean(1)}

    return toys.trainer("run", model=make, step=step, train=lockstep.Tensors(inputs), val=None, steps=3, **options)


def trained(make, **options):
    (trainer := trainer_for(make, **options)).fit()
    return trainer.model.eval()


def export(capfd, *flags):
    return lockstep_here(capfd, "export", "run", "--format", "hf", *flags)


def assert_same_outputs(loaded, live, inputs=IDS):
    torch.testing.assert_close(loaded.eval()(inputs)[0], live(inputs)[0], rtol=0, atol=1e-6)


@pytest.mark.parametrize("make", [gpt, experts, lambda: gpt().bfloat16(), lambda: torch.compile(gpt(), disable=True)])
def test_a_scripts_model_is_written_as_save_pretrained_would(capfd, make):
    live = trained(make)
    live.save_pretrained("theirs")
    before = contents(Path("run"))
    assert "from_pretrained gives the run's" in succeeded(export(capfd)).out
    assert_same_outputs(AutoModelForCausalLM.from_pretrained("run-hf"), live)
    torch.testing.assert_close(*(load_file(f"{own}/model.safetensors") for own in ("run-hf", "theirs")), rtol=0, atol=0)
    assert contents(Path("run")) == before


def test_a_sharded_run_exports_its_average_beside_a_tokenizer(capfd):
    lockstep.launch(lambda: trainer_for(gpt, strategy="fsdp", ema=0.5).fit(), 2)
    Path("out").mkdir()
    Path("out/tokenizer.json").write_text("{}")
    for flags, file in (((), "ema"), (("--weights", "last"), "model")):
        succeeded(export(capfd, "--out", "out", *flags))
        loaded = dict(AutoModelForCausalLM.from_pretrained("out").state_dict())
        torch.testing.assert_close(loaded, load_file(f"run/{file}.safetensors"), rtol=0, atol=0)
    assert Path("out/tokenizer.json").exists()


class Towers(nn.Module):
    def __init__(self, *names):
        super().__init__()
        config = transformers.BertConfig(**SIZES, intermediate_size=8)
        self.towers = nn.ModuleDict({name: transformers.BertModel(config) for name in names})
        self.head = nn.Linear(16, 2)

    def forward(self, ids):
        return [self.head(sum(tower(ids).pooler_output for tower in self.towers.values()))]


@pytest.mark.parametrize("folders", [{"text": ""}, {"query": "towers.query", "page": "towers.page"}])
def test_models_inside_a_users_module_are_found_and_its_head_is_kept(capfd, folders):
    live = trained(lambda: Towers(*folders))
    assert "head.bias" in succeeded(export(capfd)).out
    for name, folder in folders.items():
        assert_same_outputs(AutoModel.from_pretrained(Path("run-hf", folder)), live.towers[name])
    assert torch.equal(load_file("run-hf/other_weights.safetensors")["head.weight"], live.head.weight)


class Scaled(transformers.GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        self.transformer.scale = nn.Linear(1, 1)
        self.post_init()


def test_a_users_subclass_loads_its_own_export(capfd):
    live = trained(lambda: Scaled(gpt().config))
    succeeded(export(capfd))
    torch.testing.assert_close(Scaled.from_pretrained("run-hf").state_dict(), live.state_dict(), rtol=0, atol=0)


def lora(model, name="default", **options):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **options)
    return peft.get_peft_model(model, config, adapter_name=name).train()


def with_norms(model):
    (model := lora(model)).transformer.ln_f.requires_grad_(True)
    return model


def added(model):
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    return model


ADAPTERS = {
    "LoRA": lambda model: lora(model, task_type="CAUSAL_LM"),
    "DoRA with a name": lambda model: lora(model, "mine", use_dora=True, modules_to_save=["ln_f"]),
    "unfrozen norms": with_norms,
    "add_adapter": added,
    "a prompt": lambda m: peft.get_peft_model(m, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_exported_without_its_base(capfd, base, kind):
    live = trained(lambda: ADAPTERS[kind](AutoModelForCausalLM.from_pretrained(base)))
    succeeded(export(capfd))
    assert_same_outputs(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), "run-hf"), live)
    assert json.loads(Path("run-hf/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    assert Path("run-hf/adapter_model.safetensors").stat().st_size < (base / "model.safetensors").stat().st_size / 4


def test_an_adapter_that_was_trained_under_fsdp_is_saved_and_exported(capfd, base):
    lockstep.launch(
        lambda: trainer_for(lambda: lora(AutoModelForCausalLM.from_pretrained(base)), strategy="fsdp").fit(), 2
    )
    succeeded(export(capfd))
    live = lora(AutoModelForCausalLM.from_pretrained(base)).eval()
    live.load_state_dict(lockstep.Run("run").weights())
    assert_same_outputs(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), "run-hf"), live)


def test_an_adapter_keeps_embeddings_that_the_script_has_resized(capfd, base):
    def resized():
        (model := AutoModelForCausalLM.from_pretrained(base)).resize_token_embeddings(44, mean_resizing=False)
        return model

    live = trained(lambda: lora(resized()))
    succeeded(export(capfd))
    assert_same_outputs(peft.PeftModel.from_pretrained(resized(), "run-hf"), live)


def bert(kind):
    return kind(transformers.BertConfig(**SIZES, intermediate_size=8, initializer_range=0.3))


def test_an_adapter_carries_what_loading_its_base_does_not_give(capfd):
    """The file has no pooler, so one is drawn anew. PiSSA takes a random part out of the base's weights."""
    bert(transformers.BertForMaskedLM).save_pretrained("base")
    make_base = partial(transformers.BertForSequenceClassification.from_pretrained, "base", num_labels=3)
    options = {"task_type": "SEQ_CLS", "target_modules": ["query"], "init_lora_weights": "pissa_niter_1"}
    live = trained(lambda: peft.get_peft_model(make_base(), peft.LoraConfig(r=2, **options)).train())
    assert "another num_labels" in succeeded(export(capfd)).out
    assert not any("embeddings" in key for key in load_file("run-hf/adapter_model.safetensors"))
    by_config = transformers.BertForSequenceClassification.from_pretrained("base", config="run-hf/base_config.json")
    for base in (make_base(), by_config):
        assert_same_outputs(peft.PeftModel.from_pretrained(base, "run-hf"), live)


def test_an_adapter_carries_the_batchnorm_statistics_that_training_has_moved(capfd):
    sizes = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetModel(sizes).save_pretrained("base")
    pictures = 2 + IDS.float().view(12, 3, 2, 1)
    make_base = partial(transformers.ResNetModel.from_pretrained, "base")
    config = peft.LoraConfig(r=2, target_modules=["convolution"])
    live = trained(lambda: peft.get_peft_model(make_base(), config).train(), inputs=pictures, sync_batchnorm=False)
    assert "what differs from its base" in succeeded(export(capfd)).out
    assert_same_outputs(peft.PeftModel.from_pretrained(make_base(), "run-hf"), live, pictures)


def test_an_adapter_whose_base_cannot_be_loaded_carries_all_of_it(capfd):
    live = trained(lambda: lora(gpt()))
    assert "all of its base model's tensors" in succeeded(export(capfd)).out
    assert_same_outputs(peft.PeftModel.from_pretrained(gpt(), "run-hf"), live)


def test_each_of_two_adapters_is_exported_without_the_other(capfd, base):
    def make():
        model = lora(AutoModelForCausalLM.from_pretrained(base), modules_to_save=["ln_f"])
        model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True))
        return model

    live = trained(make)
    succeeded(export(capfd))
    assert_same_outputs(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), "run-hf"), live)
    live.set_adapter("second")
    second = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), "run-hf/second")
    assert_same_outputs(second, live)
    assert not any("second" in key for key in load_file("run-hf/adapter_model.safetensors"))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=8))


def changed_by(change, make=llama):
    def make_changed():
        change(model := make())
        return model

    return make_changed


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: setattr(m.model.norm, "variance_epsilon", 0.1), "model.norm.variance_epsilon is 0.1"),
        (lambda m: setattr(m.model.layers[0].mlp, "act_fn", nn.Tanh()), "mlp.act_fn is another kind of layer"),
        (lambda m: m.model.rotary_emb.inv_freq.mul_(0.5), "has another inv_freq"),
        (lambda m: m.model.norm.register_forward_hook(lambda layer, x, y: 2 * y), "runs the script's function"),
    ],
    ids=["an attribute", "an activation", "a buffer that is not persistent", "a hook"],
)
def test_a_change_that_neither_the_weights_nor_the_config_hold_is_refused(capfd, change, words):
    trained(changed_by(change))
    assert_refused(export(capfd), words, "--format safetensors")
    assert not Path("run-hf").exists()


def test_an_attribute_that_changes_during_the_run_is_refused_or_described(capfd):
    trainer = trainer_for(llama)
    for progress in trainer.steps():
        trainer.model.model.norm.variance_epsilon = 1e-6 if progress.step < 2 else 0.25
    assert_refused(export(capfd), "model.norm.variance_epsilon is 0.25")
    assert "model.norm.variance_epsilon" in succeeded(lockstep_here(capfd, "export", "run")).out
    assert json.loads(Path("run.safetensors.json").read_text())["attributes"]["model.norm"]["variance_epsilon"] == 0.25


def test_changes_that_leave_the_outputs_as_they_are_pass(capfd):
    def watch(layer, inputs, output):
        print(output.shape)

    def change(model):
        model.resize_token_embeddings(44, mean_resizing=False)
        model.config.pad_token_id = 3
        model.gradient_checkpointing_enable()
        model.enable_input_require_grads()
        model.model.layers[0].self_attn.attention_dropout = 0.1
        model.model.norm.register_forward_hook(watch)

    live = trained(changed_by(change))
    succeeded(export(capfd))
    assert_same_outputs(AutoModelForCausalLM.from_pretrained("run-hf"), live)


def test_what_from_pretrained_could_not_give_back_is_refused(capfd, base):
    def extended():
        (model := gpt()).transformer.extra = nn.Linear(1, 1)
        return model

    trained(extended)
    assert_refused(export(capfd), "transformer.extra", "--format safetensors")
    assert not Path("run-hf").exists()

    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, prefix_projection=True)
    trained(lambda: peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), prefix), fresh=True)
    assert_refused(export(capfd), "prompt_embeddings", "save_pretrained")

    toys.fit("run", steps=1, fresh=True)
    assert_refused(export(capfd), "no transformers model", "--format safetensors")


def test_an_old_run_and_a_bad_folder_are_told_what_to_do(capfd):
    trained(gpt)
    assert_refused(export(capfd, "--out", "run"), "a run's own files")
    assert_refused(export(capfd, "--out", "run/run.json"), "writes a folder")
    Path("adapter_config.json").write_text("{}")
    assert_refused(export(capfd, "--out", "."), "adapter_config.json of another model")

    header = json.loads(Path("run/run.json").read_text())
    del header["pretrained"]
    Path("run/run.json").write_text(json.dumps(header))
    assert_refused(export(capfd), "training command once more")
    trained(gpt)
    succeeded(export(capfd))
