//! The URIs that a user gives, and the addresses that they stand for.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use http::uri::Authority;

use crate::{Error, Kind, Resolver};

const USUAL_PORT: u16 = 8815;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// An IPv6 address has no brackets here.
    pub(super) host: String,
    port: u16,
    pub is_tls: bool,
}

impl Location {
    pub fn parse(uri: &str) -> Result<Self, Error> {
        let refuse = |problem: String| Error::new(Kind::BadSetting, problem);
        // It is not quoted, since it may hold a password.
        if uri.contains(['@', '?']) {
            return Err(refuse(
                "a URI holds only a host and a port; give a secret with --token-file, or in \
                 Python as token"
                    .into(),
            ));
        }
        let parsed = || {
            let (scheme, address) = uri.trim().split_once("://").unwrap_or(("grpc", uri.trim()));
            let is_tls = match &*scheme.to_ascii_lowercase() {
                "grpc" | "grpc+tcp" => false,
                "grpc+tls" => true,
                _ => return None,
            };
            let authority: Authority = address.strip_suffix('/').unwrap_or(address).parse().ok()?;
            let port = match authority.as_str() == authority.host() {
                true => USUAL_PORT,
                false => authority.port_u16().filter(|&port| port > 0)?,
            };
            let host = authority
                .host()
                .trim_matches(['[', ']'])
                .to_ascii_lowercase();
            (!host.is_empty()).then_some(Self { host, port, is_tls })
        };
        parsed().ok_or_else(|| {
            refuse(format!(
                "{uri:?} is not of the form grpc://HOST:PORT or grpc+tls://HOST:PORT"
            ))
        })
    }

    /// Of the replicas of one graph, with commas between them.
    pub fn parse_all(uris: &str) -> Result<Vec<Self>, Error> {
        // A password may have a comma in it, and no part of it is to be quoted.
        let parts = uris.split(|letter| letter == ',' && !uris.contains(['@', '?']));
        let mut all = Vec::new();
        for location in parts.map(Self::parse).collect::<Result<Vec<_>, _>>()? {
            if !all.contains(&location) {
                all.push(location);
            }
        }
        match all.iter().all(|location| location.is_tls == all[0].is_tls) {
            true => Ok(all),
            false => Err(Error::new(
                Kind::BadSetting,
                "some of the URIs have TLS and some do not; make all grpc+tls://",
            )),
        }
    }

    pub(super) fn authority(&self) -> String {
        match self.host.contains(':') {
            true => format!("[{}]:{}", self.host, self.port),
            false => format!("{}:{}", self.host, self.port),
        }
    }

    /// `None` for a name.
    pub(crate) fn address(&self) -> Option<SocketAddr> {
        Some((self.host.parse::<IpAddr>().ok()?, self.port).into())
    }

    pub(super) fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.address().is_some_and(|own| own.ip().is_loopback())
    }

    /// They are sorted, so that all ranks agree on the first.
    pub(crate) async fn resolve(&self, resolver: &Resolver) -> Result<Vec<SocketAddr>, Error> {
        if let Some(address) = self.address() {
            return Ok(vec![address]);
        }
        let (resolver, Self { host, port, .. }) = (resolver.clone(), self.clone());
        let found = tokio::task::spawn_blocking(move || resolver(&host, port)).await;
        let mut addresses = (found.unwrap_or_else(|panic| Err(panic.into()))).map_err(|cause| {
            Error::new(
                Kind::Unreachable,
                format!("its name cannot be resolved ({cause})"),
            )
        })?;
        addresses.sort_unstable();
        addresses.dedup();
        Ok(addresses)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.is_tls { "grpc+tls" } else { "grpc" };
        write!(out, "{scheme}://{}", self.authority())
    }
}
