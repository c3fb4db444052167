"""The benchmark: the installed service as a black box, beside the limits measured in the same run."""
