"""The fault run of docs/faults.md. `checker`, `books` and `due` import nothing of Aliquot's."""
