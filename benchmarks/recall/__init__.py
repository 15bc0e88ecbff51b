"""The benchmarks of recall and of `watch`. docs/recall.md and docs/watch.md have their figures."""
