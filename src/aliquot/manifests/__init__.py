"""Kubernetes objects to and from the model. The names that HAMi, KAI and NVIDIA use end here.

`kinds` lists the objects that matter, and `objects` and `*_objects` their fields. `nodes` and `pods` read one object on
its own, through a module for each dialect: `native`, `hami_*`, `kai_fractions`, `nvidia`, `mig` and `lupine`. What the
other objects say of a pod is kept in `catalog`, and applied by `membership`, `pod_volumes` and `dra.pod_claims`.
"""
