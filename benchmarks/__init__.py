"""Speed and memory, each against a peer in the same run. docs/reference/performance.md has the method."""
