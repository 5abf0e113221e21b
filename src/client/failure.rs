//! Why a call failed, whether to ask again, and what the user can do about it.

use std::error::Error;
use std::{io, iter};

use tonic::{Code, ConnectError, Status};

use super::{Remote, is_tls};

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// `None` if asking again is of no use.
    pub passing: Option<Cause>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Overloaded,
    Stalled,
    Draining,
    Starting,
    Peer,
    /// Without one of those five reasons, as from a proxy.
    Unavailable,
    Unreachable,
    Broken,
    Frozen,
}

impl Remote {
    pub fn failure(&self, status: &Status) -> Failure {
        // Only a status that was made on this side has a source.
        match status.source() {
            Some(error) => self.lost(error),
            None => self.refused(status),
        }
    }

    pub fn frozen(&self) -> Failure {
        let (uri, patience) = (&self.uri, self.patience);
        Failure {
            passing: Some(Cause::Frozen),
            message: format!("{uri:?} did not answer in {patience:?}; check that it is running"),
        }
    }

    fn refused(&self, status: &Status) -> Failure {
        let text = status.message();
        let reason = text.strip_prefix("[UNAVAILABLE] ");
        let cause = match reason.and_then(|reason| reason.split(':').next()) {
            Some("overloaded") => Cause::Overloaded,
            Some("stalled") => Cause::Stalled,
            Some("draining") => Cause::Draining,
            Some("starting") => Cause::Starting,
            Some("peer") => Cause::Peer,
            _ => Cause::Unavailable,
        };
        let remedy = match status.code() {
            Code::Unauthenticated if is_tls(&self.uri) => {
                " (see --token-file, --client-cert and --client-key)"
            }
            Code::Unauthenticated => " (see --token-file; for TLS, write grpc+tls://)",
            Code::Unimplemented => " (is this a hopfeed server?)",
            _ => "",
        };
        Failure {
            passing: (status.code() == Code::Unavailable).then_some(cause),
            message: format!("{:?} answered: {text}{remedy}", self.uri),
        }
    }

    fn lost(&self, error: &(dyn Error + 'static)) -> Failure {
        let (uri, detail) = (&self.uri, root_cause(error));
        if detail.contains("timed out") || detail.contains("timeout") {
            return self.frozen();
        }
        let is_refused = causes(error)
            .filter_map(|cause| cause.downcast_ref::<io::Error>())
            .any(|cause| cause.kind() == io::ErrorKind::ConnectionRefused);
        if is_refused {
            return Failure {
                passing: Some(Cause::Unreachable),
                message: format!(
                    "no server is listening at {uri:?}; start one with `hopfeed serve`"
                ),
            };
        }
        // tonic does not export the errors of rustls, so they are told apart by their text.
        let remedy = if detail.contains("not valid for name") {
            "write the host as the server's certificate names it"
        } else if detail.contains("CaUsedAsEndEntity") {
            "the server's certificate is an authority's; make it again with `-addext \
             basicConstraints=CA:FALSE`"
        } else if detail.contains("invalid peer certificate") {
            "give the authority that signed the server's certificate with --tls-ca"
        } else if detail.contains("corrupt message") || detail.contains("handshake eof") {
            "if the server has no TLS, write grpc://"
        } else if is_tls(uri) {
            "check the address, and that the server trusts --client-cert, if one is given"
        } else {
            "check the address"
        };
        let (cause, what) = match causes(error).any(|cause| cause.is::<ConnectError>()) {
            true => (Cause::Unreachable, "cannot connect to"),
            false => (Cause::Broken, "lost the connection to"),
        };
        Failure {
            passing: Some(cause),
            message: format!("{what} {uri:?}: {detail}; {remedy}"),
        }
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

/// The errors around it say little more than "transport error".
pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    let root = causes(error).last().unwrap_or(error);
    root.to_string().trim_end_matches('.').to_owned()
}
