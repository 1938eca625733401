"""The program behind scripts/check-gpu. It needs only Python's standard library."""
