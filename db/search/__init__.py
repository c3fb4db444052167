"""Search by what a person types: SQL functions, and the indexes that they use."""
