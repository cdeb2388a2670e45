"""The fields in use of pods, nodes and all that they contain. Decoding skips all others."""

from datetime import datetime

from msgspec import Struct, field

Quantity = str | int | float


class ApiStruct(Struct, rename="camel", gc=False):
    """A type of the API, whose fields are camelCase in JSON."""


class Owner(ApiStruct):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Meta(ApiStruct):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[Owner] = []
    finalizers: list[str] = []
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None

    @property
    def controller(self) -> Owner | None:
        for owner in self.owner_references:
            if owner.controller:
                return owner
        return None


class Object(ApiStruct):
    metadata: Meta = field(default_factory=Meta)


class Condition(ApiStruct):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class Expression(ApiStruct):
    key: str = ""
    operator: str = ""
    values: list[str] = []


class LabelSelector(ApiStruct):
    match_labels: dict[str, str] = {}
    match_expressions: list[Expression] = []


class NodeSelectorTerm(ApiStruct):
    match_expressions: list[Expression] = []
    match_fields: list[Expression] = []


class NodeSelector(ApiStruct):
    node_selector_terms: list[NodeSelectorTerm] = []


_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class NodePreference(ApiStruct):
    weight: int = 0
    preference: NodeSelectorTerm = field(default_factory=NodeSelectorTerm)


class NodeAffinity(ApiStruct):
    preferred: list[NodePreference] = field(default=[], name=_PREFERRED)
    required: NodeSelector | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")


class PodAffinityTerm(ApiStruct):
    label_selector: LabelSelector | None = None
    namespaces: list[str] = []
    namespace_selector: LabelSelector | None = None
    topology_key: str = ""
    match_label_keys: list[str] = []
    mismatch_label_keys: list[str] = []


class PodPreference(ApiStruct):
    weight: int = 0
    pod_affinity_term: PodAffinityTerm = field(default_factory=PodAffinityTerm)


class PodAffinity(ApiStruct):
    preferred: list[PodPreference] = field(default=[], name=_PREFERRED)
    required: list[PodAffinityTerm] = field(default=[], name="requiredDuringSchedulingIgnoredDuringExecution")


class Affinity(ApiStruct):
    node_affinity: NodeAffinity | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


class Toleration(ApiStruct):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""


class Spread(ApiStruct):
    when_unsatisfiable: str = ""
    topology_key: str = ""
    max_skew: int = 0
    min_domains: int = 1
    label_selector: LabelSelector | None = None
    match_label_keys: list[str] = []
    node_affinity_policy: str = ""
    node_taints_policy: str = ""


class Named(ApiStruct):
    name: str = ""


class ClaimUse(ApiStruct):
    name: str = ""
    request: str = ""  # empty for all of the claim's


class Resources(ApiStruct):
    limits: dict[str, Quantity] = {}
    requests: dict[str, Quantity] = {}
    claims: list[ClaimUse] | None = None


class VolumeClaimSpec(ApiStruct):
    access_modes: list[str] = []
    resources: Resources = field(default_factory=Resources)
    selector: LabelSelector | None = None
    storage_class_name: str | None = None
    volume_attributes_class_name: str = ""
    volume_mode: str = ""
    volume_name: str = ""


class VolumeClaimStatus(ApiStruct):
    phase: str = ""


class PersistentVolumeClaim(Object):
    spec: VolumeClaimSpec = field(default_factory=VolumeClaimSpec)
    status: VolumeClaimStatus = field(default_factory=VolumeClaimStatus)


class Disk(ApiStruct):
    """An in-tree volume source. Each kind sets one of the fields that name a disk."""

    volume_id: str = field(default="", name="volumeID")
    disk_uri: str = field(default="", name="diskURI")
    pd_name: str = ""
    volume_path: str = ""
    iqn: str = ""
    image: str = ""
    pool: str = "rbd"
    monitors: list[str] = []
    read_only: bool = False

    @property
    def identity(self) -> str:
        return self.volume_id or self.disk_uri or self.pd_name or self.volume_path or self.iqn


class Disks(ApiStruct):
    aws_elastic_block_store: Disk | None = None
    azure_disk: Disk | None = None
    cinder: Disk | None = None
    gce_persistent_disk: Disk | None = None
    iscsi: Disk | None = None
    portworx_volume: Disk | None = None
    rbd: Disk | None = None
    vsphere_volume: Disk | None = None


class ClaimMount(ApiStruct):
    claim_name: str = ""


class Ephemeral(ApiStruct):
    volume_claim_template: PersistentVolumeClaim = field(default_factory=PersistentVolumeClaim)


class PodCertificate(ApiStruct):
    key_type: str = ""


class Projection(ApiStruct):
    pod_certificate: PodCertificate | None = None


class Projected(ApiStruct):
    sources: list[Projection] = []


class Volume(Disks):
    """A pod's volume, with only the sources that limit where the pod can run."""

    name: str = ""
    persistent_volume_claim: ClaimMount | None = None
    ephemeral: Ephemeral | None = None
    projected: Projected | None = None


class Port(ApiStruct):
    container_port: int = 0
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = ""


class RestartRule(ApiStruct):
    action: str = ""


class VolumeMount(ApiStruct):
    bind_mount_options: list[str] = []


class SeccompProfile(ApiStruct):
    type: str = ""


class CgroupOptions(ApiStruct):
    mount_mode: str = ""


class SecurityContext(ApiStruct):
    seccomp_profile: SeccompProfile | None = None
    cgroup_options: CgroupOptions | None = None


class Container(ApiStruct):
    name: str = ""
    resources: Resources = field(default_factory=Resources)
    restart_policy: str = ""
    ports: list[Port] = []
    restart_policy_rules: list[RestartRule] = []
    volume_mounts: list[VolumeMount] = []
    host_cgroup_namespace: bool | None = None
    security_context: SecurityContext | None = None


class ClaimEntry(Named):
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class RequestMapping(ApiStruct):
    container_name: str = ""
    resource_name: str = ""
    request_name: str = ""


class ExtendedClaimStatus(ApiStruct):
    resource_claim_name: str = ""
    request_mappings: list[RequestMapping] = []


class SchedulingGroup(ApiStruct):
    pod_group_name: str = ""


class WorkloadReference(Named):
    pod_group: str = ""
    pod_group_replica_key: str = ""


class PodSpec(ApiStruct):
    containers: list[Container] = []
    init_containers: list[Container] = []
    node_name: str = ""
    scheduler_name: str = ""
    priority: int | None = None
    priority_class_name: str = ""
    preemption_policy: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: list[Toleration] = []
    scheduling_gates: list[Named] = []
    overhead: dict[str, Quantity] = {}
    resources: Resources | None = None
    host_network: bool = False
    host_users: bool | None = None
    pod_network: str = ""
    security_context: SecurityContext | None = None
    volumes: list[Volume] = []
    resource_claims: list[ClaimEntry] = []
    topology_spread_constraints: list[Spread] = []
    scheduling_group: SchedulingGroup | None = None
    workload_ref: WorkloadReference | None = None  # in Kubernetes 1.35 alone

    @property
    def all_containers(self) -> list[Container]:
        """Every container, init containers first."""
        return self.init_containers + self.containers


class Stop(ApiStruct):
    reason: str = ""
    message: str = ""


class ContainerState(ApiStruct):
    waiting: Stop | None = None
    running: ApiStruct | None = None
    terminated: Stop | None = None


class ContainerStatus(Named):
    state: ContainerState | None = None
    last_state: ContainerState | None = None
    restart_count: int = 0
    resources: Resources | None = None
    allocated_resources: dict[str, Quantity] = {}


class ExtraResources(ApiStruct):
    container_name: str = ""  # empty for the whole pod
    requests: dict[str, Quantity] = {}


class ClaimedResource(Named):
    quantity: Quantity = 0
    per_pod: Quantity = 0
    per_container: Quantity = 0


class ClaimedResources(ApiStruct):
    """What the devices of one claim take of the node, in Kubernetes 1.36 and 1.37."""

    containers: list[str] = []
    resources: dict[str, Quantity] = {}
    mapping: list[ClaimedResource] = []
    overhead: list[ClaimedResource] = []


class PodStatus(ApiStruct):
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []
    phase: str = ""
    start_time: datetime | None = None
    nominated_node_name: str = ""
    resources: Resources | None = None
    allocated_resources: dict[str, Quantity] = {}
    resource_claim_statuses: list[ClaimEntry] = []
    extended_resource_claim_status: ExtendedClaimStatus | None = None
    extra_node_allocatable_resources: list[ExtraResources] | None = None
    node_allocatable_resource_claim_statuses: list[ClaimedResources] | None = None
    conditions: list[Condition] = []

    @property
    def all_containers(self) -> list[ContainerStatus]:
        return self.init_container_statuses + self.container_statuses


class Pod(Object):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def has_ended_unfinished(self) -> bool:
        """Whether it has failed, or was told to stop and exited with 0, which the kubelet also calls Succeeded."""
        if self.status.phase != "Succeeded":
            return self.status.phase == "Failed"
        was_evicted = any(each.type == "DisruptionTarget" and each.status == "True" for each in self.status.conditions)
        return was_evicted or self.metadata.deletion_timestamp is not None


class Taint(ApiStruct):
    key: str = ""
    value: str = ""
    effect: str = ""


class NodeSpec(ApiStruct):
    unschedulable: bool = False
    taints: list[Taint] = []


class Address(ApiStruct):
    type: str = ""
    address: str = ""


class NodeSystemInfo(ApiStruct):
    container_runtime_version: str = ""
    kubelet_version: str = ""


class NodeStatus(ApiStruct):
    addresses: list[Address] = []
    capacity: dict[str, Quantity] = {}
    allocatable: dict[str, Quantity] = {}
    declared_features: list[str] = []
    conditions: list[Condition] = []


class Node(Object):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


class PriorityClass(Object):
    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""
