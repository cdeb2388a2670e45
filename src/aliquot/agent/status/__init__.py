"""What the agent tells the API server: its cards, its events, idle pods, and limits that are not in force."""
