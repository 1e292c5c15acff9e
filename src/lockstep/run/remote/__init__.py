"""A run in object storage. A job trains in a local folder as usual, and this package keeps the two in step.

| Module | Job |
|---|---|
| `bucket.py` | the requests, through fsspec |
| `commits.py` | what the store holds: blobs that are named for their content, and numbered commits that list them |
| `download.py` | from a commit to files, and the copy that `Run` and the commands read |
| `working_copy.py` | the folder that a job trains in, and whether it may go on from there |
| `contents.py`, `sending.py` | what goes into the next commit, and the requests that make it |
| `upload.py` | the thread that makes one commit after another |

None of them imports torch.
"""
