//! Rows that lie over a store's files: those of its appends, and those of one request.
//!
//! New rows are a [`Delta`]. Once each of its edges has its `place`, it is written as a [`Segment`].
//! Opening a store merges all its segments into one **layer**, and a request's own rows make a second.
//! Node numbers and edge positions count through the layers as they would in a compacted store, so
//! nothing above this crate can tell the two apart.

mod delta;
mod insertions;
mod layer;
mod laying;
mod merged_list;
mod place;
mod segment;
mod sorted_keys;

pub use delta::{Delta, NewColumn, NewEdges, NewNodes};
pub use insertions::Insertions;
pub(crate) use layer::{Found, Layer};
pub use merged_list::MergedList;
pub use place::{EdgeKey, LocalReader, Placed, StoreReader, find_places};
pub use segment::{AppendedEdge, Segment};
pub use sorted_keys::SortedKeys;
