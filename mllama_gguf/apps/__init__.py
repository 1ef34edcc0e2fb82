"""The command line, the server, the captioner, `inspect` and `bench`. Each parses, calls the pipeline, and prints."""
