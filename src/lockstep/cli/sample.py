"""`lockstep sample RUN --out DIR`."""

from lockstep.cli.trained import Command


def main(argv: list[str]) -> int:
    return Command("sample", "sample", "Draw samples from a trained generative model.", parallel=False).main(argv)
