//! Why a call failed, and what follows from that for its next attempt.

use hopfeed_engine::RequestError;
use hopfeed_proto::{Reason, Refusal};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    /// The name of the column at fault, or empty.
    pub subject: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Refused(Reason),
    /// A setting or a file of the client's cannot be used.
    BadSetting,
    /// The request or its reply is too large for the client.
    TooLarge,
    /// The peer is there, and its answer is not a hopfeed server's.
    BadReply,
    Unreachable,
    /// One end does not accept the other's certificate.
    Distrusted,
    Broken,
    Frozen,
    /// A proxy says that it cannot reach the server.
    NoUpstream,
    /// The connection has a token that its file no longer has.
    OutdatedToken,
    /// No replica has answered for the whole timeout, or the client is closed.
    Unavailable,
    /// The replicas were silent for the whole timeout.
    Deadline,
}

/// What is at fault, and so who might still answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// Every replica would say the same.
    Request,
    /// The replica is well, and the request is over its limits, newer than it, or for a version
    /// that it lacks.
    Unfit,
    /// The replica would say the same again.
    Refusing,
    /// The replica is well, and may answer after a pause.
    Busy,
    /// The replica has said that it cannot serve for now.
    NotServing,
    /// The replica has said nothing.
    Lost,
}

impl Kind {
    pub(crate) fn fault(self) -> Fault {
        use Reason::*;
        match self {
            Self::Refused(OverLimit | NewerThanServer | NoSuchVersion) => Fault::Unfit,
            Self::Refused(Overloaded | Stalled) => Fault::Busy,
            Self::Refused(Draining | Starting | PeerDown | Broken) => Fault::NotServing,
            Self::OutdatedToken => Fault::NotServing,
            Self::Refused(UnknownGraph | GraphChanged | NotPeer | Damaged) => Fault::Refusing,
            Self::Refused(BadCredentials | NeedsTls | OtherUser) => Fault::Refusing,
            Self::Refused(ServerBug | Unimplemented) | Self::BadReply => Fault::Refusing,
            Self::Refused(InvalidRequest | UnknownName | LostTable | OutOfRange) => Fault::Request,
            Self::Refused(NotSupplied) | Self::BadSetting | Self::TooLarge => Fault::Request,
            Self::Unavailable | Self::Deadline => Fault::Request,
            Self::Unreachable | Self::Distrusted | Self::Broken | Self::Frozen => Fault::Lost,
            Self::NoUpstream | Self::Refused(Cancelled) => Fault::Lost,
        }
    }

    /// Whether the same call may succeed later.
    pub fn is_retryable(self) -> bool {
        matches!(self.fault(), Fault::Busy | Fault::NotServing | Fault::Lost)
    }
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            subject: String::new(),
        }
    }

    pub fn bad_reply(problem: impl std::fmt::Display) -> Self {
        let advice = "check that it is a hopfeed server";
        Self::new(
            Kind::BadReply,
            format!("the server's reply is wrong: {problem}; {advice}"),
        )
    }

    pub fn frozen(patience: std::time::Duration) -> Self {
        Self::new(
            Kind::Frozen,
            format!("it did not answer in {patience:?}; check that it is running"),
        )
    }

    /// For a command's output, where a script may look for the name of a refusal's gRPC code.
    pub fn with_code(&self) -> String {
        match self.kind {
            Kind::Refused(reason) => Refusal::new(reason, &self.message).status_message(),
            _ => self.message.clone(),
        }
    }

    pub(crate) fn closed(name: &str) -> Self {
        Self::new(
            Kind::Unavailable,
            format!("the connection to {name} is closed; connect or open again"),
        )
    }

    pub(crate) fn with_advice(mut self, advice: &str) -> Self {
        self.message = format!("{} ({advice})", self.message);
        self
    }
}

impl From<Refusal> for Error {
    fn from(
        Refusal {
            reason,
            subject,
            message,
        }: Refusal,
    ) -> Self {
        Self {
            kind: Kind::Refused(reason),
            message,
            subject,
        }
    }
}

impl From<RequestError> for Error {
    fn from(error: RequestError) -> Self {
        error.refusal().into()
    }
}
