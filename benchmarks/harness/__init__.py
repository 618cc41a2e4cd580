"""What all measurements share: the cases, the checks of results, the timing and the options."""
