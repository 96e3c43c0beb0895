"""Run by scripts/benchmark and scripts/soak. docs/performance.md has the method."""
