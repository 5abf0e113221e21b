"""Running the `hopfeed` program."""
