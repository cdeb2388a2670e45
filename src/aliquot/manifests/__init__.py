"""Kubernetes objects to and from the model. The names that HAMi, KAI and NVIDIA use end here."""
