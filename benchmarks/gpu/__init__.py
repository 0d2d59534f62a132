"""The cost of a step on a GPU: `race` directs, and each `worker` runs `contenders` on `works`."""
