//! Why a request is refused, and the one place where an error gets its machine-readable reason.

use std::fmt::{self, Debug, Display, Write};

use hopfeed_proto::{Malformed, Reason, Refusal};
use hopfeed_store::DRAW_VERSION;
use hopfeed_store::versions::spell_versions;

use crate::index::IndexError;
use crate::metrics::{Metrics, Unavailable};
use crate::pipeline::{BudgetError, PipelineError, TableError};
use crate::sample::SampleError;
use crate::source::PeerError;

/// A status travels percent-encoded in a header, and clients cap their headers.
const MAX_STATUS_BYTES: usize = 870;

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("draw_version {0} is newer than this server's {DRAW_VERSION}; upgrade the server")]
    Newer(u32),
    #[error("{problem}")]
    Invalid { problem: String },

    #[error("there is no {kind} {name}; choose from {known}")]
    Unknown {
        kind: &'static str,
        name: Quoted,
        known: Examples,
    },

    #[error("{what} out of range: {found}; {range}")]
    OutOfRange {
        what: &'static str,
        found: Examples,
        range: String,
    },

    #[error(
        "unknown original ids: {found}; ids must be spelled as in the build's input, and a view has appended ones after `refresh`"
    )]
    UnknownIds { found: Examples },

    #[error(
        "{name} is not what this request was made for: the server holds other data now; connect \
         again, or serve the earlier store"
    )]
    Changed { name: Quoted },

    #[error(
        "the server's store lists its edge types in another order than this request was made \
         for, which gives other batches; connect again, or serve the earlier store"
    )]
    Reordered,
    #[error(
        "there is no version {version} here, only {}; connect to one of those, or give the server \
         that version",
        spell_versions(known)
    )]
    NoVersion { version: u64, known: Vec<u64> },
    #[error("{count} {what} are more than the limit of {limit}; {remedy}")]
    TooMany {
        what: &'static str,
        count: u64,
        limit: u64,
        remedy: &'static str,
    },

    /// From the code around the engine.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Unavailable(#[from] Unavailable),

    #[error(transparent)]
    Pipeline(#[from] PipelineError),
}

impl From<IndexError> for RequestError {
    fn from(error: IndexError) -> Self {
        Self::Pipeline(error.into())
    }
}

impl From<SampleError> for RequestError {
    fn from(error: SampleError) -> Self {
        Self::Pipeline(error.into())
    }
}

impl From<BudgetError> for RequestError {
    fn from(error: BudgetError) -> Self {
        Self::Pipeline(error.into())
    }
}

impl From<PeerError> for RequestError {
    fn from(error: PeerError) -> Self {
        Self::Pipeline(error.into())
    }
}

impl From<TableError> for RequestError {
    fn from(error: TableError) -> Self {
        Self::Pipeline(error.into())
    }
}

impl RequestError {
    pub fn invalid(problem: impl Into<String>) -> Self {
        Self::Invalid {
            problem: problem.into(),
        }
    }

    /// An invalid request, for which this column is at fault.
    pub fn invalid_column(column: &str, problem: String) -> Self {
        let subject = column.into();
        Self::Refused(Refusal {
            subject,
            ..Refusal::new(Reason::InvalidRequest, problem)
        })
    }

    /// Turns a lack of room that others cause into a reason to ask again.
    pub fn unless_crowded(self, metrics: &Metrics) -> Self {
        match self {
            Self::Pipeline(PipelineError::Index(IndexError::Crowded)) => {
                let why = "other requests hold the server's --index-memory";
                metrics.counted(Unavailable::Overloaded(why)).into()
            }
            other => other,
        }
    }

    /// Its message is short enough for a header.
    pub fn refusal(&self) -> Refusal {
        let mut message = Shortened::default();
        if write!(message, "{self}").is_err() {
            message.text.push_str("...");
        }
        let (reason, subject) = self.reason();
        Refusal {
            reason,
            subject: subject.into(),
            message: message.text,
        }
    }

    /// With the name of the column at fault, if there is one.
    fn reason(&self) -> (Reason, &str) {
        let reason = match self {
            Self::Malformed(_) | Self::Invalid { .. } => Reason::InvalidRequest,
            Self::Newer(_) => Reason::NewerThanServer,
            Self::Unknown { kind: "graph", .. } => Reason::UnknownGraph,
            Self::Unknown { .. } | Self::UnknownIds { .. } => Reason::UnknownName,
            Self::OutOfRange { .. } => Reason::OutOfRange,
            Self::Changed { .. } | Self::Reordered => Reason::GraphChanged,
            Self::NoVersion { .. } => Reason::NoSuchVersion,
            Self::TooMany { .. } => Reason::OverLimit,
            Self::Unavailable(why) => why.reason(),
            Self::Refused(refusal) => return (refusal.reason, &refusal.subject),
            Self::Pipeline(error) => return reason_in_pipeline(error),
        };
        (reason, "")
    }
}

fn reason_in_pipeline(error: &PipelineError) -> (Reason, &str) {
    use IndexError::{
        Abandoned, Allocation, BadPart, BadWeight, Crowded, NoRoom, NoScratch, NoWeight,
        NotSupplied,
    };
    use PipelineError::{Budget, DoesNotFit, Index, Panicked, Peer, Sample, Table};
    use SampleError::{NoMemory, NoNegative, NoSeedTime, TooMany};

    let reason = match error {
        Index(BadWeight { column, .. } | NoWeight { column } | BadPart { column, .. })
        | Sample(NoSeedTime { column }) => {
            return (Reason::InvalidRequest, column);
        }
        Index(NotSupplied { name, .. }) => return (Reason::NotSupplied, name),
        DoesNotFit(error) => return (Reason::OutOfRange, &error.column),
        Peer(error) | Index(IndexError::Peer(error)) | Sample(SampleError::Peer(error)) => {
            match error {
                PeerError::Down(_) => Reason::PeerDown,
                PeerError::Refused {
                    reason, subject, ..
                } => {
                    return (Reason::try_from(*reason).unwrap_or_default(), subject);
                }
                PeerError::Malformed => Reason::ServerBug,
                PeerError::Cancelled => Reason::Cancelled,
            }
        }
        Table(TableError::Differs { .. } | TableError::NotHolder) | Sample(NoNegative { .. }) => {
            Reason::InvalidRequest
        }
        Table(TableError::Lost { .. }) => Reason::LostTable,
        Index(NoRoom { .. } | NoScratch { .. } | Allocation(_))
        | Table(
            TableError::NoRoom { .. } | TableError::TooMany { .. } | TableError::Allocation(_),
        )
        | Sample(TooMany { .. })
        | Budget(BudgetError::TooLarge { .. } | BudgetError::TooLargeToAnswer { .. }) => {
            Reason::OverLimit
        }
        Budget(BudgetError::Unavailable(why)) => why.reason(),
        Index(Crowded | IndexError::NotReady) | Sample(NoMemory { .. }) => Reason::Overloaded,
        Sample(SampleError::Damaged { .. }) => Reason::Damaged,
        Sample(SampleError::Cancelled) | Index(Abandoned) => Reason::Cancelled,
        Panicked => Reason::ServerBug,
    };
    (reason, "")
}

/// Fails once it is full, so that a cause that quotes megabytes is never copied.
#[derive(Default)]
struct Shortened {
    text: String,
    encoded_bytes: usize,
}

impl Write for Shortened {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for letter in text.chars() {
            self.encoded_bytes += match letter.is_ascii_alphanumeric() {
                true => 1,
                false => 3 * letter.len_utf8(),
            };
            if self.encoded_bytes > MAX_STATUS_BYTES {
                return Err(fmt::Error);
            }
            self.text.push(letter);
        }
        Ok(())
    }
}

/// A client's text in a message: escaped, and cut short so that the remedy after it survives.
#[derive(Clone)]
pub struct Quoted(String);

impl From<&str> for Quoted {
    fn from(text: &str) -> Self {
        Self(match text.char_indices().nth(48) {
            None => format!("{text:?}"),
            Some((cut, _)) => format!("{:?}...", &text[..cut]),
        })
    }
}

impl Display for Quoted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl Debug for Quoted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, formatter)
    }
}

/// The first few of many things, and how many there are.
#[derive(Debug, Default)]
pub struct Examples {
    first: Vec<String>,
    count: usize,
}

impl Examples {
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }
}

impl<T: Display> FromIterator<T> for Examples {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut examples = Self::default();
        for item in items {
            if examples.count < 8 {
                examples.first.push(item.to_string());
            }
            examples.count += 1;
        }
        examples
    }
}

impl Display for Examples {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.count > self.first.len() {
            let first = self.first.join(", ");
            return write!(formatter, "{} in all, starting [{first}]", self.count);
        }
        write!(formatter, "[{}]", self.first.join(", "))
    }
}
