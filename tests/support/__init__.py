"""What several test files share. The modules here drive `plan`, the scheduler's cache, or a real control plane."""
