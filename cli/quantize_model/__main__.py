"""The entry point. It imports next to nothing, so that Ctrl-C is handled from the start."""

from quantize_model.process import guarded


def start() -> None:
    with guarded():
        from quantize_model.main import main

        main()


if __name__ == "__main__":
    start()
