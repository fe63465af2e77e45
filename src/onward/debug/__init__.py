"""Carries out `onward check`, `onward replay` and `onward demo`.

`check.py` and `replay.py` launch the script in a throw-away folder (`scratch_run.py`). They send
orders (`orders.py`) to a probe in its worker (`probes.py`), which takes fingerprints, kills the
worker or stops it. `kills.py` chooses where to kill. `compare.py` compares what the probe has
written, `files.py` what the script has, and `check_report.py` puts the result in words.
"""
