"""What a suite would miss: the search for instructions that matter, and the contracts derived from it."""
