"""Entry point of `python -m pointup` and `torchrun -m pointup`."""

from pointup.cli.app import run_program

if __name__ == "__main__":
    run_program()
