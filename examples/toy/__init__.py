"""The parts from which the demo model and the tests' files are made."""
