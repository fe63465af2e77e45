"""Adds RITM's flags, config keys and checkpoints to `onward run SCRIPT.py:FUNCTION`."""

# The config keys that RITM's flags become, with their defaults.
RITM_DEFAULTS = {"workers": 4, "batch_size": -1}
NO_RESUME = {"resume_exp": None, "resume_prefix": "latest", "start_epoch": 0}

# The variable that holds, as JSON, the config keys that differ from attempt to attempt.
KEYS_VARIABLE = "ONWARD_FUNCTION_KEYS"
