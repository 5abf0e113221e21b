//! The Flight actions, as typed requests.

use bytes::Bytes;

use crate::{
    DescribeRequest, Encoded, IdTranslation, InspectRequest, Malformed, OpenTableRequest, Request,
    SupplyRequest, TableHold,
};

macro_rules! actions {
    ($($variant:ident($request:ty) = $name:literal: $description:literal,)*) => {
        /// Each is answered with JSON.
        #[derive(Clone, Debug)]
        pub enum Action {
            $($variant(Box<$request>),)*
        }

        impl Action {
            /// The name and the description of each.
            pub const ALL: &[(&str, &str)] = &[$(($name, $description),)*];

            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $name,)*
                }
            }

            pub fn encode(self) -> Bytes {
                match self {
                    $(Self::$variant(request) => request.encode(),)*
                }
            }

            /// `None` for an unknown name.
            pub fn decode(name: &str, body: &Bytes) -> Option<Result<Self, Malformed>> {
                Some(match name {
                    $($name => <$request>::decode(body).map(Box::new).map(Self::$variant),)*
                    _ => return None,
                })
            }
        }
    };
}

actions! {
    Describe(DescribeRequest) = "describe": "A graph's types, columns and digests",
    Lookup(IdTranslation) = "lookup": "Original ids to node numbers",
    OriginalIds(IdTranslation) = "original_ids": "Node numbers to original ids",
    Prepare(Request) = "prepare": "Builds a request's indexes, and counts its seeds",
    Derive(Request) = "derive": "Works out a request's transforms, and describes their result",
    Inspect(InspectRequest) = "inspect": "Whether an edge type is symmetric, and its loops",
    Supply(SupplyRequest) = "supply": "Lends the server a column or a set of the client's",
    OpenTable(OpenTableRequest) = "open_table": "Makes a writable table, or joins it",
    RenewTable(TableHold) = "renew_table": "Renews a table's lease",
    CloseTable(TableHold) = "close_table": "Lets go of a table",
}
