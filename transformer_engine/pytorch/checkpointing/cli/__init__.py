"""The te-checkpoint command. It is the fork's own, and does not go upstream.

It imports only `format/` from the rest of the package, so it needs no GPU driver. Imports go down
this list:

    __main__.py, arguments.py   the command line, and the exit status
    convert/, reports/          convert; inspect, verify and diff
    files/                      each kind of file: telling them apart, reading and writing
    content/                    what any checkpoint holds: tensors, FP8 states, ranks and shards
    locations.py, progress.py   paths and URLs; long work
    errors.py
"""
