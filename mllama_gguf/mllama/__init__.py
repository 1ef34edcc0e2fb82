"""Llama 3.2 Vision: its files' layouts, its network and that network's back ends, its processor, and converting."""
