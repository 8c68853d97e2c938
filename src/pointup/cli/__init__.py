"""The `pointup` command. Subcommands import their libraries when they run, so `--help` is fast."""
