"""The decisions behind a run at a URL. Nothing here opens one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep import Config, InputError
from lockstep.run.remote import commits
from lockstep.run.remote.commits import Blob, Commit
from lockstep.run.remote.contents import Backlog, Saved, choose

steps = st.sets(st.integers(1, 12))


@given(steps, steps, steps, st.sampled_from(Backlog))
def test_the_store_gets_the_newest_checkpoint_and_never_loses_its_newest_or_a_kept_one(local, stored, kept, backlog):
    saved = [Saved(step, step in stored, step in kept) for step in sorted(local)]
    to_send, staying = choose(saved, stored, kept & stored, backlog)
    after = {*to_send, *staying}
    assert set(to_send) <= local - stored and set(staying) <= stored
    assert max(after, default=0) == max(local | stored, default=0)
    assert kept & stored <= after and local & stored <= after
    if backlog in (Backlog.KEPT, Backlog.ALL):
        assert kept & local <= after


def test_an_upload_that_has_fallen_behind_skips_to_the_newest_checkpoint():
    saved = [Saved(40, False, False), Saved(50, False, False)]
    assert choose(saved, [10, 20], [], Backlog.ONE_KEPT) == ([50], [20])
    assert choose(saved, [10, 20], [], Backlog.ALL) == ([50, 40], [])


def commit_of(name):
    return Commit(3, "id", "series", 1.5, {name: [Blob(2, "a" * 64, 10)]}, {})


@given(st.data())
def test_a_commit_that_is_cut_short_does_not_count(data):
    text = commit_of("run.json").encode()
    assert commits.decode(text, 3, "url") == commit_of("run.json")
    assert commits.decode(text[: data.draw(st.integers(0, len(text) - 1))], 3, "url") is None


@pytest.mark.parametrize("name", ["../outside", "/etc/outside", "images/../../outside", ".origin.json"])
def test_a_commit_cannot_name_a_file_outside_the_run(name):
    with pytest.raises(InputError, match="not inside a run folder"):
        commits.decode(commit_of(name).encode(), 3, "url")


def test_pruning_spares_what_another_job_is_sending_and_the_users_own_objects():
    old, used, ahead = (f"objects/{number}-{'a' * 64}.0" for number in (1, 2, 4))
    assert commits.unused([old, used, ahead, "objects/notes.txt"], up_to=3, in_use={used}) == [old]


@given(
    st.text("abcXYZ019/+=", min_size=1, max_size=20).map("Qq{}".format),
    st.sampled_from(["s3://key:{}@bucket/run", "s3://bucket/run?X-Amz-Signature={}", "sftp://user:{}@host/run"]),
    st.sampled_from(["run_dir", "init_from", "branch_from"]),
)
def test_a_url_with_a_secret_is_refused_without_repeating_it(secret, form, field):
    with pytest.raises(InputError, match="credentials") as refusal:
        Config(**{field: form.format(secret)})
    assert secret not in str(refusal.value)
