"""The comparison groups of tools/compare. GROUPS in compare.py maps their names to functions."""
