//! What this process may use of its machine, from which the defaults of the engine and the build follow.
//!
//! The count of cores needs nothing here: `available_parallelism` heeds affinity and CPU quotas.

mod bounds;
mod cgroups;

use std::fs;
use std::path::{Path, PathBuf};

pub use bounds::GivenBounds;
pub use cgroups::cgroup_memory_limit;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

const MOUNTS: &str = "/proc/self/mountinfo";

#[derive(Clone, Copy, Debug)]
pub struct MemoryLimits {
    /// The machine's memory, or the limit of a cgroup. The page cache counts, and gives way.
    pub resident: u64,
    /// What `ulimit -v` leaves. Mapped files count in full.
    pub address_space: u64,
    /// What `ulimit -d` leaves. Mapped files do not count.
    pub data: u64,
}

/// A line of `/proc/self/mountinfo`.
struct Mount {
    /// The folder of the file system that is seen at `point`.
    root: PathBuf,
    point: PathBuf,
    kind: String,
    options: String,
}

impl MemoryLimits {
    pub fn of_this_process() -> Self {
        let limits = [
            physical_memory(),
            cgroup_memory_limit(&read("/proc/self/cgroup"), &read(MOUNTS)),
            // The kernel ignores it, but Slurm sets it where it watches a job's memory itself.
            #[cfg(target_os = "linux")]
            soft_limit(Resource::RLIMIT_RSS),
        ];
        let status = read("/proc/self/status");
        let left = |resource, field| {
            let used = number_after(field, &status).unwrap_or(0) << 10;
            soft_limit(resource).map_or(u64::MAX, |limit| limit.saturating_sub(used))
        };
        Self {
            resident: limits.into_iter().flatten().min().unwrap_or(u64::MAX),
            address_space: left(Resource::RLIMIT_AS, "VmSize:"),
            data: left(Resource::RLIMIT_DATA, "VmData:"),
        }
    }

    /// The bytes of stores that may be expected in the page cache.
    pub fn page_cache(self) -> u64 {
        self.resident / 5 * 4
    }

    /// What can be shared out. Half of a `ulimit` goes to stacks, to the untouched ends of growing
    /// lists, and to freed blocks that the allocator keeps mapped.
    pub fn usable(self) -> u64 {
        self.resident.min(self.address_space.min(self.data) / 2)
    }
}

/// The kernel is asked directly, because systemd can hide `/proc/meminfo` from a service.
#[cfg(target_os = "linux")]
fn physical_memory() -> Option<u64> {
    Some(nix::sys::sysinfo::sysinfo().ok()?.ram_total())
}

#[cfg(not(target_os = "linux"))]
fn physical_memory() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    Some(system.total_memory()).filter(|&bytes| bytes > 0)
}

/// Whether the files of this folder lie in memory.
pub fn is_in_memory(folder: &Path) -> bool {
    let folder = folder.canonicalize().unwrap_or_default();
    let above = parse_mounts(&read(MOUNTS))
        .into_iter()
        .filter(|mount| folder.starts_with(&mount.point));
    (above.max_by_key(|mount| mount.point.as_os_str().len()))
        .is_some_and(|mount| ["tmpfs", "ramfs"].contains(&&*mount.kind))
}

pub fn soft_limit(resource: Resource) -> Option<u64> {
    Some(getrlimit(resource).ok()?.0).filter(|&limit| limit != RLIM_INFINITY)
}

fn parse_mounts(mountinfo: &str) -> Vec<Mount> {
    let mount = |line: &str| {
        let (place, system) = line.split_once(" - ")?;
        let (mut place, mut system) = (place.split(' '), system.split(' '));
        let path = |text: &str| PathBuf::from(text.replace("\\040", " "));
        Some(Mount {
            root: path(place.nth(3)?),
            point: path(place.next()?),
            kind: system.next()?.into(),
            options: system.nth(1)?.into(),
        })
    };
    mountinfo.lines().filter_map(mount).collect()
}

/// Empty where there is no such file, as on macOS.
fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

fn number_after(field: &str, text: &str) -> Option<u64> {
    let mut words = text.split_whitespace().skip_while(|word| *word != field);
    words.nth(1)?.parse().ok()
}
