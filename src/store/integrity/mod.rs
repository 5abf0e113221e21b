//! Sees to it that only bytes that match their checksums are used.
//!
//! Files are checked whole before they are mapped, and watched from then on. So a batch pays only
//! for one question once its rows have been read: has any file changed?

mod checksums;
mod record;
mod stamp;
mod system;
mod watch;

pub use checksums::{check_files_once, verify_file, verify_files};
pub use record::boot_id;
pub use watch::FileWatch;
