"""Records the models that a script saves and loads, with no change to the script."""
