"""The message for each reason why a pod waits, in one table for each family of reasons."""
