# clipped where it has been measured to learn faster (docs/results.md), otherwise count.
name: auto
