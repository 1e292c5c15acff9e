import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.cli import write_recipe

from lockstep import InputError
from lockstep.cli.parsing.config_file import MAX_BYTES
from lockstep.cli.train import resolve
from lockstep.durations import to_seconds
from lockstep.run.recipe_record import settings_of

CLEAN = "# A comment\nbatch_size: 128\nlr: 0.001\nname: café\ntrackers: [wandb, mlflow]\ndrop_last: false\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    recipe = write_recipe(folder)

    def load(content, *flags):
        path = folder / "settings.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return resolve([recipe, "--config", str(path), *flags])

    return load


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param(CLEAN.replace("0.001", "1e-3"), id="exponent with no dot"),
        pytest.param(CLEAN.replace("0.001", "1E-03"), id="spreadsheet exponent"),
        pytest.param(CLEAN.replace("0.001", ".001"), id="no leading zero"),
        pytest.param(CLEAN.replace("0.001", "'0.001'").replace("128", '"128"'), id="quoted numbers"),
        pytest.param(CLEAN.replace("0.001", "!!float 1e-3"), id="tagged number"),
        pytest.param(CLEAN.replace("128", "128.0"), id="whole float"),
        pytest.param(CLEAN.replace("128", "0128"), id="leading zero"),
        pytest.param(CLEAN.replace("batch_size", "batch-size"), id="dashes"),
        pytest.param(CLEAN.replace("batch_size", "--batch-size"), id="pasted flag"),
        pytest.param(CLEAN.replace("false", "No"), id="no"),
        pytest.param(CLEAN.replace("false", "FALSE"), id="capitals"),
        pytest.param(CLEAN.replace("[wandb, mlflow]", "\n  - wandb\n  - mlflow"), id="block list"),
        pytest.param(CLEAN.replace("[wandb, mlflow]", "\n\t- wandb\n\t- mlflow"), id="tab indent"),
        pytest.param(CLEAN.replace("[wandb, mlflow]", "wandb, mlflow"), id="list with no brackets"),
        pytest.param(CLEAN.replace(": ", ":\t").replace("\n", "\t\n"), id="tabs"),
        pytest.param(CLEAN.replace(": ", ":\xa0"), id="no-break spaces"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="crlf"),
        pytest.param(CLEAN.replace("\n", "\r"), id="cr"),
        pytest.param(f"{CLEAN}batch-size: 128\n", id="a setting repeated with the same value"),
        pytest.param(CLEAN.strip(), id="no last newline"),
        pytest.param(f"---\n{CLEAN}...\n", id="document marks"),
        pytest.param(f"{CLEAN}---\n", id="empty second document"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(CLEAN.encode("utf-16-le"), id="utf-16 with no mark"),
        pytest.param(("\ufeff" + CLEAN).encode("utf-16-be"), id="utf-16 big-endian"),
        pytest.param(json.dumps(yaml.safe_load(CLEAN), indent="\t"), id="json"),
    ],
)
def test_a_file_as_people_write_it_means_what_it_says(load, content):
    job = load(content)
    assert (job.config.batch_size, job.config.trackers, job.config.drop_last) == (128, ("wandb", "mlflow"), False)
    assert (job.recipe.lr, job.recipe.name) == (0.001, "café")


@pytest.mark.parametrize("text", ["no", "010", "1e3", "1:30", "2024-01-02", "true", "0x10", "1_000", "a#b"])
def test_text_stays_text_whatever_it_looks_like(load, text):
    assert load(f"name: {text}").recipe.name == text


def test_numbers_are_never_octal_or_base_60(load):
    config = load("seed: 010\ntime_limit: 1:30:00\ncheckpoint_every: 00:10:00\nsteps: 1e4").config
    assert (config.seed, config.steps) == (10, 10_000)
    assert to_seconds(config.time_limit) == 5400
    assert config.checkpoint_every == "00:10:00", "a time, not 600 steps"


def test_a_tilde_is_the_home_folder_in_a_path_and_nothing_when_alone(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    job = load("data: ~/images\nrun_dir: ~/runs/a\nweights: ~\nema:\nmicro_batch_size: None")
    assert (job.recipe.data, job.config.run_dir) == (Path("/home/ada/images"), Path("/home/ada/runs/a"))
    assert (job.recipe.weights, job.config.ema, job.config.micro_batch_size) == (None, None, None)


@pytest.mark.parametrize("content", ["", "\n", "# nothing yet\n", "{}", "---\n"])
def test_an_empty_file_changes_nothing(load, content):
    assert load(content).config.batch_size == 64


def test_an_alias_repeats_a_value(load):
    config = load("batch_size: &size 8\nmicro_batch_size: *size").config
    assert (config.batch_size, config.micro_batch_size) == (8, 8)


def test_a_tab_inside_quotes_is_kept(load):
    assert load("name:\t'a\tb'").recipe.name == "a\tb"


BOMB = "a: &a [x, x, x]\n" + "".join(
    f"{b}: &{b} [*{a}, *{a}, *{a}]\n" for a, b in zip("abcdefg", "bcdefgh", strict=True)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nbatchsize: 8", "line 2: there is no setting named 'batchsize'. Did you mean batch_size?"),
        ("learning_rate: 0.1", "Did you mean lr?"),
        ("config: other.yaml", "no setting named 'config'"),
        ("lr: 1\nseed: 1\nlr: 2", "line 3: lr was already set on line 1"),
        ("batch_size: 16\nbatch-size: 32", "line 2: batch-size was already set on line 1"),
        ("lr: 1\n---\nlr: 2", "line 3: lr was already set on line 1"),
        ("lr: 0,001", "line 1: lr cannot be '0,001'. Give a number, with no commas"),
        ("lr: nan", "lr cannot be 'nan'"),
        ("lr: true", "lr cannot be 'true'"),
        ("lr:", "lr has no value"),
        ("steps: 1.5", "steps cannot be '1.5'. Give a whole number"),
        ("steps: 1e999", "steps cannot be '1e999'"),
        ("betas: [0.9]", "betas cannot be '0.9'"),
        ("time_limit: 1:30", "not a length of time"),
        ("optimizer: adma", "Did you mean adam?"),
        ("augment: maybe", "Give true or false"),
        ("trainer:\n  steps: 3", "trainer is nested too deeply"),
        ("layers: " + "[" * 50_000, "settings.yaml is nested too deeply"),
        (BOMB, "line 2: b is nested too deeply"),
        ("layers: &self [*self]", "layers is nested too deeply"),
        ("name: *.jpg", "put text with special characters in single quotes"),
        ("name: !!python/object/apply:os.getcwd []", "name has the tag"),
        ("lr = 0.1", "write each setting as `name: value`"),
        ("lr:0.1", "with a space after the colon"),
        ("- lr: 0.1", "write each setting as `name: value`"),
        ("seed: 1\nname: 'open", "line 2: this is not YAML"),
        ("name: café".encode("cp1252"), "line 1: this is not UTF-8"),
        (b"\x89PNG\r\n\x1a\n\0\0", "Save the file as UTF-8"),
        ("name: a\x01b", "characters that YAML does not allow"),
        ("#" * (MAX_BYTES + 1), "over the limit of 256 KiB"),
        ("recipe: digits", "this file is for digits"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_faulty_file_is_refused_by_name(load, content, message):
    with pytest.raises(InputError) as refusal:
        load(content)
    assert message in str(refusal.value)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    recipe = write_recipe(tmp_path)
    with pytest.raises(InputError, match=r"absent\.yaml cannot be read"):
        resolve([recipe, "--config", str(tmp_path / "absent.yaml")])
    with pytest.raises(InputError, match="is a folder"):
        resolve([recipe, "--config", str(tmp_path)])


@given(
    name=st.text(st.characters(codec="utf-8")),
    lr=st.floats(allow_nan=False),
    width=st.integers(-(2**70), 2**70),
    layers=st.lists(st.integers(0, 9), max_size=3),
    allow_unicode=st.booleans(),
)
def test_whatever_yaml_writes_is_read_back_as_it_was(load, name, lr, width, layers, allow_unicode):
    settings = {"name": name, "lr": lr, "width": width, "layers": layers}
    read = settings_of(load(yaml.safe_dump(settings, allow_unicode=allow_unicode)).recipe)
    assert {key: read[key] for key in settings} == settings


@given(
    st.binary(max_size=30) | st.lists(st.sampled_from([*"\n\t -:,[]{}&*!|>'\"#?%\\", "lr", "name", "1"])).map("".join)
)
def test_no_content_ends_in_a_traceback(load, content):
    try:
        assert load(content).config.batch_size == 64
    except InputError as refusal:
        assert "settings.yaml" in str(refusal)
