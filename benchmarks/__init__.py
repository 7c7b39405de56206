"""Test networks and the benchmark. They belong to the repository, not to the wheel."""
