# Two series that HAMi-WebUI exports and some dashboards query, made from the agent's own.
groups:
  - name: aliquot-hami
    rules:
      # 1 for each container and card, with the labels that those dashboards select on. Unless the scrape honours
      # labels, Prometheus renames the agent's `pod` to `exported_pod`, and so on, so those win where they exist.
      - record: aliquot:container_gpu:hami_labels
        expr: |
          label_replace(label_replace(
          label_replace(label_replace(
          label_replace(label_replace(
          label_replace(label_replace(
            (0 * aliquot_container_gpu_memory_limit_bytes + 1)
              * on (job, instance, uuid) group_left (node) group by (job, instance, uuid, node) (aliquot_gpu_healthy),
          "namespace_name", "$1", "namespace", "(.+)"), "namespace_name", "$1", "exported_namespace", "(.+)"),
          "pod_name", "$1", "pod", "(.+)"), "pod_name", "$1", "exported_pod", "(.+)"),
          "container_name", "$1", "container", "(.+)"), "container_name", "$1", "exported_container", "(.+)"),
          "device_uuid", "$1", "uuid", "(.+)"), "deviceuuid", "$1", "uuid", "(.+)")

      # Percent of the card's compute.
      - record: hami_container_core_util
        expr: |
          100 * aliquot_container_gpu_utilization_ratio
            * ignoring (node, namespace_name, pod_name, container_name, device_uuid, deviceuuid) group_right ()
            aliquot:container_gpu:hami_labels

      # MiB.
      - record: hami_container_memory_used
        expr: |
          aliquot_container_gpu_memory_used_bytes / 1048576
            * ignoring (node, namespace_name, pod_name, container_name, device_uuid, deviceuuid) group_right ()
            aliquot:container_gpu:hami_labels
