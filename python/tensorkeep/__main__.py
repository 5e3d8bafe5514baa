"""The `tensorkeep` command, which is the engine's own."""

import signal
import sys

from . import _engine


def main() -> int:
    # Python's handler would only note Ctrl-C for later. A kill at any instant leaves a store sound.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _engine.main(["tensorkeep", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
