"""Tokenizers, chat templates, images and pages."""
