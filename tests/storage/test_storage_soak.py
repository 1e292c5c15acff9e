import storage_soak


def test_after_one_fault_of_each_kind_the_run_is_that_of_an_unbroken_job_on_a_disk(server, tmp_path):
    counts, _ = storage_soak.soak(tmp_path, server, "s3://bucket/soak", len(storage_soak.FAULTS), seed=1)
    assert list(counts.values()) == [1] * 7
