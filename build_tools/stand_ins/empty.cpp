// A library that is built from this file has a name and no symbols.
