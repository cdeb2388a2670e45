"""Objects in, decisions and explanations out: what the commands and the scheduler share.

`state` keeps an engine in step with objects, and `loading` fills one from a fixed set. `plan`, `repack`, `why` and
`overview` then ask it their questions. `wording` and `*shortfalls` put its answers into words.
"""
