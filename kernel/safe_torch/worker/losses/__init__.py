"""Says what a rollback could not restore, by the names of the variables that hold it."""
