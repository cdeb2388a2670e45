"""Explains an out-of-memory failure from evidence. docs/diagnose.md has the rules, and `entry` starts the steps:

1. `collect` fills a folder from a cluster, through the `*_reads` modules, unless the user brings one.
2. `evidence` reads the folder, and `case` keeps of it what belongs to one run of one container.
3. `report` has the case judged, by `host_memory`, `device_memory`, `slices`, `holders`, `stops` and `faults`.
4. `outline` puts the report in order, and `formats` prints it.
"""
