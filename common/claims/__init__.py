"""Whether a method works: a claim is read as data, its missing runs are made, and their records give its verdict."""
