"""Picks the subcommand, and turns errors into exit statuses."""

import errno
import io
import os
import signal
import sys
from importlib import import_module

import lockstep
from lockstep.errors import InputError, RunError, suggest

COMMANDS = {
    "train": "Train a recipe. The same command again resumes it",
    "submit": "Send a training command to Slurm",
    "eval": "Score a trained run",
    "predict": "Run a trained model on files",
    "sample": "Draw samples from a trained generative model",
    "export": "Write a run's model as safetensors, pt2 or ONNX",
    "ls": "List the runs below a folder",
    "report": "Write one HTML page about one or more runs",
    "verify": "Check a run's files, and replay it bit for bit",
    "replay": "Rebuild one step, and rank its samples",
    "diff": "Find the step at which two runs part",
    "why": "Find the sample, operator or update that makes two runs differ",
    "doctor": "Check this machine or cluster",
}
# pathlib's is_dir() and exists() raise these, where they answer False for a path that is only missing.
_UNUSABLE_PATH = (errno.EACCES, errno.ENAMETOOLONG)


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell must not end a run.
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except (InputError, RunError) as error:
        _complain(str(error))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader (`| head`) has left. Python flushes stdout once more as it exits, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in _UNUSABLE_PATH or error.filename is None:
            raise
        _complain(f"{error.filename} cannot be used: {error.strerror}. Give another path.")
        return 2


def _complain(message: str) -> None:
    """Print an error message, without control characters.

    A message may quote a run folder or a config file, whose text must not steer the terminal.
    """
    from lockstep.tools.provenance import printable

    print("error:", "\n".join(map(printable, message.expandtabs().split("\n"))), file=sys.stderr)


def _dispatch(argv: list[str]) -> int:
    # torch.distributed.launch puts this flag first. It also sets LOCAL_RANK, which is what Lockstep reads.
    if argv and argv[0].startswith(("--local-rank=", "--local_rank=")):
        argv = argv[1:]
    if argv[:1] == ["help"]:
        argv = [*argv[1:], "--help"]
    if not argv or argv[0] in ("-h", "--help"):
        print(_overview(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    if argv[0] in ("-V", "--version"):
        print(f"lockstep {lockstep.__version__}")
        return 0
    if argv[0] not in COMMANDS:
        raise InputError(_unknown(argv[0]))
    return import_module(f"lockstep.cli.{argv[0]}").main(argv[1:])


def _unknown(word: str) -> str:
    from lockstep.recipes import BUILT_IN

    if word in BUILT_IN:
        return f"There is no command named {word!r}. Did you mean `lockstep train {word}`?"
    if word.startswith("-"):
        return f"A command must come before {word}, as in `lockstep train digits`. See `lockstep --help`."
    return f"There is no command named {word!r}. {suggest(word, COMMANDS)}"


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: lockstep COMMAND [options]\n\n{lockstep.__doc__}\n\ncommands:\n{commands}\n\n"
        "Start with `lockstep train digits`.\n"
        "`lockstep COMMAND --help` lists a command's options, and `lockstep --version` gives the version."
    )
