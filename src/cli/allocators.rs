//! Fits the allocators to a `ulimit` on memory, and to a server's `--memory`.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use hopfeed_engine::machine::soft_limit;
use mimalloc::sys::mi_option_arena_purge_immediate_size as RETURNED_FROM_KIB;
use nix::sys::resource::Resource;

/// mimalloc reserves this much address space at a time.
const USUAL_ARENA_BYTES: u64 = 1 << 30;
const LEAST_ARENA_BYTES: u64 = 32 << 20;
const ARENA_VARIABLE: &str = "MIMALLOC_ARENA_RESERVE";
/// A smaller block never holds a whole huge page.
const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// Under `ulimit -v` or `-d`, runs the program again with allocators that reserve little.
///
/// mimalloc takes its first gibibyte before `main`, and glibc takes 64 MiB for each thread. Either
/// would leave nothing for the stores and the stacks, and only the environment is read early enough.
pub fn fit_to_limits() {
    let limits = [Resource::RLIMIT_AS, Resource::RLIMIT_DATA].map(soft_limit);
    if let Some(limit) = limits.into_iter().flatten().min()
        && env::var_os(ARENA_VARIABLE).is_none()
        && let Ok(program) = env::current_exe()
    {
        let arena_kib = (limit / 32).clamp(LEAST_ARENA_BYTES, USUAL_ARENA_BYTES) >> 10;
        let mut arguments = env::args_os();
        // If that fails, this process may still fit.
        let _ = Command::new(program)
            .arg0(arguments.next().unwrap_or_default())
            .args(arguments)
            .env(ARENA_VARIABLE, format!("{arena_kib}KiB"))
            // An arena is never unmapped, so larger blocks are mapped one by one.
            .env(
                "MIMALLOC_ARENA_MAX_OBJECT_SIZE",
                format!("{}KiB", arena_kib / 4),
            )
            .env("MALLOC_ARENA_MAX", "1")
            .exec();
    }
}

/// Has freed blocks that are large beside `memory_bytes` go back to the kernel at once.
///
/// mimalloc keeps those under 32 MiB for four seconds or more. New blocks of other sizes come on
/// top of them, which would take a server with a small bound far past it.
pub fn return_large_blocks(memory_bytes: u64) {
    let kib = (memory_bytes / 64).max(HUGE_PAGE_BYTES) >> 10;
    let usual_kib = mimalloc::option_get(RETURNED_FROM_KIB);
    mimalloc::option_set(RETURNED_FROM_KIB, usual_kib.min(kib as _));
}
