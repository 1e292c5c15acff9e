"""Each mistake gets a message with the cause and the fix, and leaves the run folder as it was."""

import subprocess
import sys

import pytest
import torch
from support import toys
from torch import nn
from torch.utils.data import DataLoader

import lockstep
from lockstep import InputError, Tensors


def returning(make):
    return lambda model, batch: make(model(batch[0]))


def sparse_network():
    return nn.Sequential(nn.Embedding(3, 3, sparse=True))


RAGGED = [(torch.zeros(1, 6, 6 + index), 0) for index in range(12)]
NEW_RUN = [
    ({"step": returning(lambda out: {"cost": out.sum(1)})}, r"keys \['cost'\].*\"loss\""),
    ({"step": returning(lambda out: out.sum())}, "returned a Tensor"),
    ({"step": returning(lambda out: {"loss": out})}, r"shape \(2, 3\) for 2 examples"),
    ({"step": returning(lambda out: {"loss": out.mean().item()})}, "does not depend on any trainable"),
    ({"step": returning(lambda out: {"loss": out.sum(1), "count": 1})}, "named 'count'"),
    ({"step": returning(lambda out: {"loss": out.sum(1), "name": "a"})}, '"name" is a str'),
    ({"step": lambda batch: {}}, r"must take \(model, batch\)"),
    ({"best_metric": "acuracy", "best_mode": "max"}, "Did you mean accuracy"),
    ({"train": []}, "train dataset is empty"),
    ({"val": Tensors(torch.zeros(0))}, "val dataset is empty"),
    ({"train": DataLoader(toys.Pictures())}, "Pass its dataset"),
    ({"train": type("Bare", (torch.utils.data.Dataset,), {"__len__": lambda self: 9})()}, "no __getitem__"),
    ({"best_metric": None}, "best_metric is None"),
    ({"train": (torch.zeros(9), torch.zeros(9))}, r"Tensors\(x, y\)"),
    ({"train": RAGGED}, "collate="),
    ({"train": RAGGED, "workers": 1}, "^The samples of a micro-batch cannot be stacked"),
    ({"batch_size": 100}, "larger than the 96 training samples"),
    ({"steps": None}, "Set epochs, steps or time_limit"),
    ({"model": toys.network()}, "function that builds the model"),
    ({"model": lambda: nn.LazyLinear(3)}, "no size yet"),
    ({"model": lambda: nn.SyncBatchNorm(3)}, "--sync-batchnorm"),
    ({"model": nn.Linear}, r"model is called with \(\)"),
    ({"scheduler": torch.optim.lr_scheduler.StepLR}, r"scheduler is called with \(optimizer\)"),
    ({"optimizer": lambda params: torch.optim.Adam(params)}, "not its parameters"),
    ({"step": lambda model, batch: toys.classify(toys.network(), batch)}, "not another model"),
    ({"device": "gpu"}, "Did you mean cuda"),
    ({"num_workers": 2}, "Did you mean workers"),
    ({"lr": 0.1}, "Give it to the optimizer"),
    ({"model": sparse_network}, "sparse gradients"),
    ({"optimizer": torch.optim.Adam}, "function that takes the model"),
    ({"optimizer": lambda model: torch.optim.LBFGS(model.parameters()), "precision": "fp16"}, "LBFGS needs a closure"),
    ({"optimizer": lambda model: [toys.plain_sgd(model)] * 2}, "0.weight is in two optimizers"),
    ({"optimizer": lambda model: toys.plain_sgd(toys.network())}, "not in the model"),
    ({"val": None, "patience": 2}, "val dataset"),
    ({"state": {"counter": 3}}, "state_dict and load_state_dict"),
    ({"init_from": "no/such/file.pt"}, "does not exist"),
]


@pytest.mark.parametrize(("options", "message"), NEW_RUN, ids=[message for _, message in NEW_RUN])
def test_a_bad_new_run_makes_no_folder(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        toys.trainer(tmp_path / "runs" / "a", **options).fit()
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    toys.fit(folder := tmp_path_factory.mktemp("earlier"), steps=4)
    return folder


def swapped(position, layer):
    return lambda: nn.Sequential(*(layer if at == position else old for at, old in enumerate(toys.network())))


RESUME = [
    ({"steps": 3}, "has done 4 steps, and cannot be cut back to 3"),
    ({"seed": 1}, "seed was 0 and is now 1"),
    ({"batch_size": 12}, "batch_size was 6 and is now 12"),
    ({"micro_batch_size": 3}, "micro_batch_size was 2"),
    ({"precision": "bf16"}, "precision was fp32"),
    ({"train": toys.Pictures(90)}, "train data had 96 samples and now has 90"),
    ({"train": toys.Pictures(seed=3)}, "train data has other content"),
    ({"val": None}, "val data had 23 samples"),
    ({"model": swapped(5, nn.Linear(64, 4))}, r"5.weight was float32\[3, 64\] and is now float32\[4, 64\]"),
    ({"model": swapped(4, nn.Dropout(0.5))}, "other layers"),
    ({"optimizer": lambda model: torch.optim.AdamW(model.parameters(), lr=0.02)}, "lr was 0.01 and is now 0.02"),
    ({"optimizer": toys.plain_sgd}, "class was AdamW and is now SGD"),
    ({"scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2)}, "cannot resume"),
    ({"step": returning(lambda out: {"cost": out.sum(1)})}, '"loss"'),
    ({"step": returning(lambda out: {"cost": out.sum(1)}), "fresh": True}, '"loss"'),
]


@pytest.mark.parametrize(("options", "message"), RESUME, ids=[message for _, message in RESUME])
def test_a_bad_resume_changes_nothing(earlier, options, message):
    before = toys.contents(earlier)
    with pytest.raises(InputError, match=message):
        toys.trainer(earlier, **options).fit()
    assert toys.contents(earlier) == before


def test_one_changed_value_in_a_dataset_of_tensors_is_noticed(tmp_path):
    x, y = torch.randn(600, 1, 6, 6), torch.zeros(600, dtype=torch.long)
    toys.fit(tmp_path, train=Tensors(x, y), steps=1)
    y[311] = 1
    with pytest.raises(InputError, match="other content"):
        toys.trainer(tmp_path, train=Tensors(x, y))


def test_a_dataset_s_other_fingerprint_method_and_another_spelling_of_a_path_are_no_obstacle(tmp_path, monkeypatch):
    molecules = type("Molecules", (toys.Pictures,), {"fingerprint": lambda self, index: index})()
    monkeypatch.chdir(tmp_path)
    torch.save(toys.network().state_dict(), "start.pt")
    toys.fit("run", train=molecules, init_from="start.pt", steps=1)
    assert toys.fit("run", train=molecules, init_from=tmp_path / "start.pt", steps=2)["step"] == 2


def test_a_folder_with_someone_else_s_weights_is_not_overwritten(tmp_path):
    (tmp_path / "model.safetensors").write_text("precious")
    with pytest.raises(InputError, match="not a Lockstep run"):
        toys.trainer(tmp_path, fresh=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_weights_that_would_run_code_or_do_not_fit_are_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"a": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(InputError, match="never runs pickled code"):
        toys.trainer(tmp_path / "a", init_from=tmp_path / "trap.pt")
    assert not (tmp_path / "sprung").exists()
    torch.save(swapped(5, nn.Linear(64, 4))().state_dict(), tmp_path / "wide.pt")
    with pytest.raises(InputError, match=r"5.weight is \(4, 64\) there and \(3, 64\) here"):
        toys.trainer(tmp_path / "a", init_from=tmp_path / "wide.pt")


def test_tensors_refuses_uneven_lengths_and_a_transform_that_does_not_fit():
    with pytest.raises(InputError, match=r"lengths are \[3, 4\]"):
        Tensors(torch.zeros(3), torch.zeros(4))
    with pytest.raises(InputError, match="one parameter for each tensor"):
        Tensors(torch.zeros(3), torch.zeros(3), transform=lambda a, b, c: a)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda rank: {"micro_batch_size": None}, "micro_batch_size=2"),
        (lambda rank: {"seed": rank // 2}, "Rank 2 on"),
        (lambda rank: {"train": toys.Pictures(seed=rank)}, "data train fingerprint"),
    ],
)
def test_bad_input_on_three_ranks_is_said_once_with_status_2(tmp_path, capfd, options, message):
    with pytest.raises(SystemExit) as ended:
        lockstep.launch(
            lambda: toys.trainer(tmp_path / "a", **options(lockstep.cluster.world.current().rank)).fit(), nproc=3
        )
    printed = capfd.readouterr().err
    assert (ended.value.code, printed.count(message), "Traceback" in printed) == (2, 1, False)
    assert not list(tmp_path.iterdir())


def test_a_script_that_never_calls_launch_gets_status_2_too():
    script = "import lockstep; lockstep.Config(batch_size=100, micro_batch_size=32)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("error: batch_size 100 is not a multiple")
