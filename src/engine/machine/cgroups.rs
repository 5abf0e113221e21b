//! Finds the lowest memory limit of a process's cgroup and of all above it, in version 1 or 2.
//!
//! Slurm and systemd put the limit on a group that is not the root of the mount, and often not
//! the process's own.

use std::path::Path;

use super::{Mount, number_after, parse_mounts, read};

/// Past `memory.high`, a process without swap is slowed to a halt.
const LIMIT_FILES: [&str; 3] = ["memory.max", "memory.high", "memory.limit_in_bytes"];

/// Takes the texts of `/proc/self/cgroup` and `/proc/self/mountinfo`.
pub fn cgroup_memory_limit(groups: &str, mountinfo: &str) -> Option<u64> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let (mounts, mut limits) = (parse_mounts(mountinfo), Vec::new());
    for line in groups.lines() {
        let [_, controllers, own] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            continue;
        };
        let is_its_mount = |mount: &&Mount| match &*mount.kind {
            "cgroup2" => controllers.is_empty(),
            "cgroup" => has_memory(controllers) && has_memory(&mount.options),
            _ => false,
        };
        for mount in mounts.iter().filter(is_its_mount) {
            let within = Path::new(own).strip_prefix(&mount.root);
            for group in within.unwrap_or(Path::new("")).ancestors() {
                let file = |name| read(mount.point.join(group).join(name));
                limits.extend(LIMIT_FILES.map(|name| file(name).trim().parse().ok()));
                // Version 1 also tells the limits of the groups that a container cannot see.
                limits.push(number_after(
                    "hierarchical_memory_limit",
                    &file("memory.stat"),
                ));
            }
        }
    }
    limits.into_iter().flatten().min()
}
