"""`model.generate`: transformers' interface, as a client of the engine."""
