"""The scheduler's process on a real etcd and API server, beside kube-scheduler. Linux only."""
