"""Serves the users of older tools: RITM, Open3D-ML, dcm-net and Large-XLM.

Onward works with this folder deleted. The core reaches it only through `compat_table.py`.
"""
