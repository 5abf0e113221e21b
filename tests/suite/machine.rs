//! What the process may use of its machine, and the bounds that follow from it.

use std::fs;

use hopfeed_engine::machine::{GivenBounds, MemoryLimits, cgroup_memory_limit};

#[test]
fn the_lowest_limit_above_the_process_is_found() {
    let (one, two) = ("cgroup cgroup rw,cpu,memory", "cgroup2 cgroup2 rw");
    let slurm = "memory.max=max job/memory.max=500 job/task/memory.max=900 b/memory.max=1";
    for (groups, root, system, files, expected) in [
        ("0::/job/task", "/", two, slurm, Some(500)),
        (
            "0::/a.slice",
            "/",
            two,
            "a.slice/memory.high=400",
            Some(400),
        ),
        ("0::/", "/", two, "memory.max=300", Some(300)),
        ("0::/other", "/", two, slurm, None),
        (
            "4:cpu,memory:/job/step\n0::/",
            "/",
            one,
            "job/memory.limit_in_bytes=200",
            Some(200),
        ),
        (
            "4:memory:/docker/1f/a",
            "/docker/1f",
            one,
            "a/memory.limit_in_bytes=100",
            Some(100),
        ),
        (
            "4:memory:/pod/c",
            "/pod/c",
            one,
            "memory.stat=hierarchical_memory_limit\t50",
            Some(50),
        ),
    ] {
        let point = tempfile::tempdir().unwrap();
        for (name, text) in files.split(' ').filter_map(|file| file.split_once('=')) {
            let path = point.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let line = format!(
            "40 36 0:36 {root} {} rw shared:9 - {system}",
            point.path().display()
        );
        assert_eq!(cgroup_memory_limit(groups, &line), expected, "{groups}");
    }
}

/// In MiB: for requests, indexes, tables and scratch.
fn bounds(resident: u64, address_space: u64, given: GivenBounds) -> [u64; 4] {
    let of = given.settings(MemoryLimits {
        resident: resident << 20,
        address_space: address_space.saturating_mul(1 << 20),
        data: u64::MAX,
    });
    [
        of.memory_bytes,
        of.index_bytes,
        of.table_bytes,
        of.scratch_bytes,
    ]
    .map(|bytes| bytes >> 20)
}

#[test]
fn defaults_fit_beside_what_was_given() {
    let (none, any) = (GivenBounds::default(), u64::MAX);
    assert_eq!(bounds(65_536, any, none), [16_384, 2_048, 16_384, 65_536]);
    assert_eq!(bounds(512, any, none), [128, 64, 128, 65_536]);
    assert_eq!(bounds(65_536, 1_024, none), [128, 64, 128, 256]);
    let on_tmpfs = GivenBounds {
        is_scratch_in_memory: true,
        ..none
    };
    assert_eq!(bounds(512, any, on_tmpfs), [128, 64, 128, 64]);
    let with_hot_rows = GivenBounds {
        hot_rows: 224 << 20,
        ..none
    };
    assert_eq!(bounds(512, any, with_hot_rows), [64, 32, 64, 65_536]);
    let for_requests = GivenBounds {
        requests: Some(288 << 20),
        ..none
    };
    assert_eq!(bounds(512, any, for_requests), [288, 32, 64, 65_536]);
}
