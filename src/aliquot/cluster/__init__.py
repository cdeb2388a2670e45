"""Objects in, decisions and explanations out: what `plan` and the scheduler share."""
