//! A column's reduction over every node's neighbours, which is worked out once.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hopfeed_store::{Column, Dtype, EdgeType, Space};

use super::{EdgeWeights, HeldOut, IndexError, Indexes};

/// All that the values depend on.
pub struct KeptReduction<'a> {
    pub edges: &'a EdgeType,
    pub column: &'a Column,
    pub weights: Option<&'a EdgeWeights>,
    pub held_out: Option<&'a HeldOut>,
    /// Tells the ways of reducing apart.
    pub method: String,
}

impl Indexes {
    /// `reduce` is given float32 zeros, a row for each target, and a flag that tells it to stop.
    pub fn kept<Failure: From<IndexError> + Send>(
        &self,
        of: KeptReduction,
        reduce: impl FnOnce(&mut [f32], &AtomicBool) -> Result<(), Failure> + Send,
    ) -> Result<Arc<Column>, Failure> {
        let weights = of.weights.map(|weights| &weights.column.digest);
        let held_out = of.held_out.map(|held_out| &held_out.key);
        let (edges, column) = (&of.edges.digest, &of.column);
        let key = format!(
            "kept {edges} {} {:?} {weights:?} {held_out:?} {}",
            column.digest, column.name, of.method
        );
        let row_bytes = column.values_per_row() * Dtype::Float32.size();
        let bytes = u64::from(of.edges.adjacency.num_targets()) * row_bytes as u64;
        self.get_or_fail(key, |room| {
            let allotment = match room.reserve(bytes) {
                Ok(()) => Space::memory(bytes).allot(bytes).expect("it is empty"),
                Err(no_room @ IndexError::NoRoom { .. }) => {
                    let allotment = self.allot_scratch(bytes).ok_or(no_room)?;
                    room.reserve_for_scratch()?;
                    allotment
                }
                Err(other) => return Err(other.into()),
            };
            let mut values = allotment.zeros(bytes).map_err(IndexError::from)?;
            reduce(bytemuck::cast_slice_mut(&mut values), room.abandoned)?;
            let values = values.make_read_only().map_err(IndexError::from)?;
            Ok(column.reduced(values, allotment))
        })
    }
}
