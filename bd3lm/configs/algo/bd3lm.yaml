name: bd3lm
