"""A whole decoder as one function of public ops, which a `Program` can replay."""
