//! Why a call failed, in a form that a program can act on.

use percent_encoding::{NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};

use crate::Reason;

pub const REASON_TRAILER: &str = "hopfeed-reason";
pub const SUBJECT_TRAILER: &str = "hopfeed-subject";

/// A gRPC status code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub i32);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    /// The name of the column at fault, or empty.
    pub subject: String,
    pub message: String,
}

/// The first of a code's reasons stands for it where a proxy has dropped the trailer.
const CODES: [(i32, &[Reason]); 12] = {
    use Reason::*;
    [
        (1, &[Cancelled]),
        (3, &[InvalidRequest, NewerThanServer]),
        (5, &[UnknownName, UnknownGraph, LostTable]),
        (8, &[OverLimit]),
        (9, &[GraphChanged, NotPeer, NoSuchVersion]),
        (10, &[NotSupplied]),
        (11, &[OutOfRange]),
        (12, &[Unimplemented]),
        (13, &[ServerBug]),
        (
            14,
            &[Broken, Overloaded, Stalled, Draining, Starting, PeerDown],
        ),
        (15, &[Damaged]),
        (16, &[BadCredentials, NeedsTls, OtherUser]),
    ]
};

impl Code {
    pub const OK: Self = Self(0);
    pub const UNKNOWN: Self = Self(2);
    pub const DEADLINE_EXCEEDED: Self = Self(4);
    pub const PERMISSION_DENIED: Self = Self(7);
    pub const INTERNAL: Self = Self(13);
    pub const UNAVAILABLE: Self = Self(14);

    pub fn name(self) -> &'static str {
        const BY_NUMBER: &str = "OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND \
            ALREADY_EXISTS PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED \
            OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED";
        (BY_NUMBER.split(' ').nth(self.0 as usize)).unwrap_or("UNKNOWN")
    }

    pub fn usual_reason(self) -> Option<Reason> {
        (CODES.iter().find(|(code, _)| *code == self.0)).map(|(_, reasons)| reasons[0])
    }
}

impl Reason {
    pub fn code(self) -> Code {
        let listed = CODES.iter().find(|(_, reasons)| reasons.contains(&self));
        Code(listed.expect("every reason has a code").0)
    }

    /// Whether the same request may be answered later.
    pub fn is_retryable(self) -> bool {
        self.code() == Code::UNAVAILABLE
    }
}

impl Refusal {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            reason,
            subject: String::new(),
            message: message.into(),
        }
    }

    /// pyarrow folds several codes into one exception, so the message repeats the code by name.
    pub fn status_message(&self) -> String {
        format!("[{}] {}", self.reason.code().name(), self.message)
    }

    pub fn encoded_subject(&self) -> String {
        utf8_percent_encode(&self.subject, NON_ALPHANUMERIC).to_string()
    }

    /// From the trailers `hopfeed-subject` and `grpc-message`, as they travel.
    pub fn decode(reason: Reason, subject: &[u8], status_message: &[u8]) -> Self {
        let [subject, text] =
            [subject, status_message].map(|text| percent_decode(text).decode_utf8_lossy());
        let tag = format!("[{}] ", reason.code().name());
        Self {
            reason,
            subject: subject.into(),
            message: text.strip_prefix(&tag).unwrap_or(&text).into(),
        }
    }
}
