"""The webhook, a process of its own: it sends GPU pods to Aliquot, and turns away those that could never run."""
