"""The entry point of the `gpuext` command."""

from .system import skip_slow_imports


def main() -> int:
    skip_slow_imports()
    from .cli.main import main as run

    return run()


if __name__ == "__main__":
    raise SystemExit(main())
