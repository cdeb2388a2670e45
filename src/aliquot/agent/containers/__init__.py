"""What a GPU container is given: its CDI spec, and the files that it shares with the agent."""
