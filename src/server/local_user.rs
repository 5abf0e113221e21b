//! Which user is at the other end of a loopback connection.
//!
//! Every user of a shared machine can reach loopback, and TCP carries no credentials. Linux lists
//! each socket with its owner, so the server looks up the caller's end there. Netlink would be
//! quicker than `/proc`, but sandboxes such as gVisor do not answer it.

use std::net::SocketAddr;
use std::time::Instant;
use std::{fs, io};

use nix::unistd::geteuid;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

/// Ids below this are root's and those of services, under which only an administrator can run a
/// proxy or a scraper.
const FIRST_PERSON: u32 = 1000;
/// nginx runs its workers as this user by default. In a rootless container, all users outside it
/// appear as this one.
const NOBODY: u32 = 65534;

/// A socket's own address, and then its peer's.
type Ends = [SocketAddr; 2];
type SocketOwners = foldhash::HashMap<Ends, u32>;

/// Fails where the server could not tell its own user from the others.
pub(super) fn require_recognition() -> io::Result<()> {
    match is_distinct(geteuid().as_raw())? {
        true => read_owners().map(drop),
        false => Err(io::Error::other("in its user namespace, all have its id")),
    }
}

/// Whether the caller is the server's own user, or a system account.
pub async fn is_trusted(caller: SocketAddr, server: SocketAddr) -> io::Result<bool> {
    // A table that changes while it is read can skip a row.
    let found = match owner([caller, server]).await? {
        None => owner([caller, server]).await?,
        found => found,
    };
    match found.filter(|&id| id == geteuid().as_raw() || id < FIRST_PERSON || id == NOBODY) {
        Some(id) => is_distinct(id),
        None => Ok(false),
    }
}

/// Whether the id stands for one user only.
fn is_distinct(id: u32) -> io::Result<bool> {
    let maps_every_user = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    Ok(id != NOBODY || maps_every_user(fs::read_to_string("/proc/self/uid_map")?))
}

/// Reading the table takes milliseconds, so connections that arrive together share one reading.
async fn owner(ends: Ends) -> io::Result<Option<u32>> {
    static LATEST: Mutex<Option<(Instant, SocketOwners)>> = Mutex::const_new(None);
    let asked_at = Instant::now();
    let mut latest = LATEST.lock().await;
    // In an older table, the same ports may have been another user's.
    let (_, owners) = match latest.take().filter(|(read_at, _)| *read_at > asked_at) {
        Some(fresh) => latest.insert(fresh),
        None => latest.insert((Instant::now(), spawn_blocking(read_owners).await??)),
    };
    Ok(owners.get(&canonical(ends)).copied())
}

/// gRPC's C++ client reaches IPv4 addresses through IPv6 sockets.
fn canonical(ends: Ends) -> Ends {
    ends.map(|end| (end.ip().to_canonical(), end.port()).into())
}

/// The owners of the machine's open TCP sockets.
#[cfg(target_os = "linux")]
fn read_owners() -> io::Result<SocketOwners> {
    use procfs::ProcError;

    // systemd can hide `/proc/net` from a service, but not the process's own folder.
    let process = procfs::process::Process::myself().map_err(io::Error::other)?;
    let mut sockets = process.tcp().map_err(io::Error::other)?;
    match process.tcp6() {
        // The kernel has no IPv6.
        Err(ProcError::NotFound(_)) => {}
        more => sockets.extend(more.map_err(io::Error::other)?),
    }
    Ok((sockets.into_iter())
        // A socket that its process has closed has no inode, and may be listed as root's.
        .filter(|row| row.inode != 0)
        .map(|row| (canonical([row.local_address, row.remote_address]), row.uid))
        .collect())
}

#[cfg(not(target_os = "linux"))]
fn read_owners() -> io::Result<SocketOwners> {
    Err(io::Error::other("only Linux says who owns a socket"))
}
