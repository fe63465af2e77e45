"""Lets SIGXFSZ end each Python that has this folder on its path. By default, Python ignores it."""

import signal

signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
