"""Divides a card's time among its containers, and holds each to its compute limit."""
