"""The GPU instance profiles of each model, as `nvidia-smi mig -lgip` and `-lgipp` list them."""

from dataclasses import astuple, dataclass, fields

A100, A30, H100 = 0x20B0, 0x20B7, 0x2330  # PCI device IDs


@dataclass(frozen=True)
class MigProfile:
    model: int
    name: str
    index: int  # NVML_GPU_INSTANCE_PROFILE_*
    id: int
    instance_count: int
    size: int  # in memory slices
    last_start: int  # it can start at each multiple of its size up to this
    slices: int
    multiprocessors: int
    memory_mib: int
    copy_engines: int
    decoders: int
    jpeg_engines: int
    ofa_engines: int

    @property
    def starts(self) -> range:
        return range(0, self.last_start + 1, self.size)


# Each model's first is its smallest, and its last the whole GPU. None of them has an encoder.
_ALL = [
    MigProfile(A100, "1g.5gb", 0, 19, 7, 1, 6, 1, 14, 4864, 1, 0, 0, 0),
    MigProfile(A100, "1g.5gb+me", 7, 20, 1, 1, 6, 1, 14, 4864, 1, 1, 1, 1),
    MigProfile(A100, "1g.10gb", 9, 15, 4, 2, 6, 1, 14, 9856, 1, 1, 0, 0),
    MigProfile(A100, "2g.10gb", 1, 14, 3, 2, 4, 2, 28, 9856, 2, 1, 0, 0),
    MigProfile(A100, "3g.20gb", 2, 9, 2, 4, 4, 3, 42, 19968, 3, 2, 0, 0),
    MigProfile(A100, "4g.20gb", 3, 5, 1, 4, 0, 4, 56, 19968, 4, 2, 0, 0),
    MigProfile(A100, "7g.40gb", 4, 0, 1, 8, 0, 7, 98, 40192, 7, 5, 1, 1),
    MigProfile(A30, "1g.6gb", 0, 14, 4, 1, 3, 1, 14, 5952, 1, 1, 0, 0),
    MigProfile(A30, "1g.6gb+me", 7, 21, 1, 1, 3, 1, 14, 5952, 1, 1, 1, 1),
    MigProfile(A30, "2g.12gb", 1, 5, 2, 2, 2, 2, 28, 11968, 2, 2, 0, 0),
    MigProfile(A30, "2g.12gb+me", 8, 6, 1, 2, 2, 2, 28, 11968, 2, 2, 1, 1),
    MigProfile(A30, "4g.24gb", 3, 0, 1, 4, 0, 4, 56, 24000, 4, 4, 1, 1),
    MigProfile(H100, "1g.10gb", 0, 19, 7, 1, 6, 1, 16, 9984, 1, 1, 1, 0),
    MigProfile(H100, "1g.10gb+me", 7, 20, 1, 1, 6, 1, 16, 9984, 1, 1, 1, 1),
    MigProfile(H100, "1g.20gb", 9, 15, 4, 2, 6, 1, 26, 20096, 1, 1, 1, 0),
    MigProfile(H100, "2g.20gb", 1, 14, 3, 2, 4, 2, 32, 20096, 2, 2, 2, 0),
    MigProfile(H100, "3g.40gb", 2, 9, 2, 4, 4, 3, 60, 40448, 3, 3, 3, 0),
    MigProfile(H100, "4g.40gb", 3, 5, 1, 4, 0, 4, 64, 40448, 4, 4, 4, 0),
    MigProfile(H100, "7g.80gb", 4, 0, 1, 8, 0, 7, 132, 81152, 8, 7, 7, 1),
]


def of_model(pci_device_id: int) -> dict[str, MigProfile]:
    return {profile.name: profile for profile in _ALL if profile.model == pci_device_id}


def c_header() -> str:
    members = (
        f"{'const char *' if each.type is str else 'unsigned '}{each.name};"
        for each in fields(MigProfile)
    )
    rows = (", ".join(map(repr, astuple(profile))).replace("'", '"') for profile in _ALL)
    return (
        f"struct mig_profile {{ {' '.join(members)} }};\n"
        f"#define MIG_PROFILES {', '.join(f'{{{row}}}' for row in rows)}\n"
    )
