//! The `hopfeed` command.

/// glibc gives a batch's large lists back to the kernel, and the next batch faults them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    hopfeed::main()
}
