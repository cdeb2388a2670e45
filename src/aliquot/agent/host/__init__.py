"""The node's files, cgroups and SELinux labels, and the built C libraries."""
