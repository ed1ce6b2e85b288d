# @package _global_
# The baseline: more of the same training.
