"""Each kind of file: telling them apart, reading them and writing them."""
