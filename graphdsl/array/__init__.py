"""The array library: a module for each subject, with its op classes and the functions to call."""
