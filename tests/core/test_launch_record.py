"""A run folder says which commit trained it, and holds no secret."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import plain, toys
from support.cli import lockstep_here
from support.jobs import require

import lockstep
from lockstep.run import secrets


@pytest.mark.parametrize(
    ("typed", "recorded"),
    [
        ("--hf-token abc --lr 1", "--hf-token <hidden> --lr 1"),
        ("--token=abc db.password=1 --wandbApiKey x", "--token=<hidden> db.password=<hidden> --wandbApiKey <hidden>"),
        ("--my_key 0123456789abcdef0123456789", "--my_key <hidden>"),
        ("--data https://ada:pw@host/x?sig=1&a=2", "--data https://ada:<hidden>@host/x?sig=<hidden>&a=2"),
        ("-t hf_" + "a" * 34, "-t <hidden>"),
        (
            "--use-auth-token --pad-token [PAD] --max-tokens 512 --label-key y --token-file a --url http://a:80/b@c",
            None,
        ),
    ],
)
def test_secrets_are_told_from_other_flags(typed, recorded):
    assert secrets.hide_in_command(typed.split()) == (recorded or typed).split()


def test_no_file_holds_a_secret_of_the_command_or_the_recipe_and_a_resume_may_have_another(tmp_path, monkeypatch):
    @dataclass
    class Private(lockstep.Recipe):
        api_key: str = ""

        def build(self, config):
            raise NotImplementedError

    def train(key, fails):
        trainer = toys.trainer(tmp_path, **plain.job(), recipe=Private(api_key=key), info={"flags": sys.argv})
        for progress in trainer.steps():
            trainer.print(sys.argv, trainer.recipe)
            if fails and progress.step == 2:
                raise PermissionError(f"{key} and {sys.argv[2]} have expired")

    monkeypatch.setattr(sys, "argv", ["train.py", "--hf-token", "sesame-1"])
    with pytest.raises(SystemExit):
        lockstep.launch(lambda: train("sesame-2", fails=True))
    assert "<hidden> and <hidden> have expired" in lockstep.Run(tmp_path).summary["error"]["message"]
    assert [path.name for path, (content, _) in toys.contents(tmp_path).items() if b"sesame" in content] == []
    train("sesame-3", fails=False)
    assert lockstep.Run(tmp_path).summary["status"] == "finished"


def test_diff_shows_the_script_s_commit_and_its_uncommitted_changes(tmp_path, monkeypatch, capfd):
    require("git")

    def git(*words):
        who = ["-c", "user.name=Ada", "-c", "user.email=ada@example.invalid"]
        return subprocess.run(["git", *who, *words], check=True, capture_output=True, text=True).stdout

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "train.py", raising=False)
    git("init")
    commits = []
    for name in "ab":
        Path("train.py").write_text(name)
        git("add", "train.py")
        git("commit", "-m", name)
        commits.append(git("rev-parse", "HEAD")[:12])
        Path("train.py").write_text("a")
        toys.fit(name, **plain.job(steps=1))
    lines = [line.split() for line in lockstep_here(capfd, "diff", "a", "b").out.splitlines()]
    assert ["commit", *commits] in lines and ["uncommitted", "changes", "no", "yes"] in [line[:4] for line in lines]


@pytest.mark.parametrize("url", ["s3://bucket/run/", Path("s3://bucket/run")])
def test_a_url_is_not_taken_for_a_folder(url):
    assert lockstep.Config(run_dir=url).run_dir == "s3://bucket/run"
