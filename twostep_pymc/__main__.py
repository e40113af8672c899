"""``python -m twostep_pymc`` is the `twostep` command."""

from twostep_pymc.cli.main import launch

if __name__ == "__main__":
    raise SystemExit(launch())
