"""Operators that stand in for whole layers. The layers' modules define what they must compute."""
