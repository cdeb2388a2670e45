"""Measures the memory that containers hold on a card, and lends what is free to elastic containers."""
