"""Here and not in the metadata, so that a tree that was never installed knows it too."""

VERSION = "0.2.0"
