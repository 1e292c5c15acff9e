"""`lockstep predict RUN FILES`."""

from lockstep.cli.trained import Command


def main(argv: list[str]) -> int:
    return Command("predict", "predict", "Run a trained model on files or folders.").main(argv)
