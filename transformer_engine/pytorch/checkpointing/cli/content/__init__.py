"""What a checkpoint holds, whichever kind of file it came from."""
