//! The `hopfeed` program. `docs/architecture.md` follows a batch through its crates.

mod bench;
mod cli;

pub use cli::main;
