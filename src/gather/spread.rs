//! Narrows rows at the shards that own them, so that they travel narrow between shards too.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::narrow::{Widener, Writer};
use super::vector::{LOOKAHEAD, prefetch_row};
use super::{ColumnRows, GatherError, Narrow, Picks};
use crate::store::Column;
use crate::store::shards::{NEVER, PeerError, RowsAsked, Share, Topic};

/// The answer is the rows, and then their scales if they have any.
#[derive(Serialize, Deserialize)]
pub struct NarrowAsked<'a> {
    pub rows: Cow<'a, RowsAsked>,
    narrow: Narrow,
}

impl NarrowAsked<'_> {
    /// The rows must be here.
    pub fn answer(&self, column: Arc<Column>) -> Result<Vec<u8>, GatherError> {
        let Self { rows, narrow } = self;
        PeerError::unless(narrow.shortens(column.dtype, column.values_per_row()))?;
        let source = ColumnRows {
            column,
            picks: Picks::Own(rows.indices.clone().into()),
            dtype: narrow.dtype(),
            narrow: Some(*narrow),
        };
        let (count, width) = (source.count(), source.row_bytes());
        let mut answer = Vec::with_capacity(count * (width + size_of::<f32>()));
        answer.resize(count * width, 0);
        let scales = source.fill(0..count, &mut answer)?;
        answer.extend(bytemuck::cast_slice(&scales));
        Ok(answer)
    }
}

impl ColumnRows {
    /// Leaves the scales in `writer`, in the order of the rows.
    pub(super) fn narrow_spread<I: Copy + Into<u64>>(
        &self,
        (indices, narrow): (&[I], Narrow),
        (widener, writer): (&mut Widener, &mut Writer),
        out: &mut [u8],
    ) -> Result<(), PeerError> {
        let (rows, width) = (&self.column.rows, self.row_bytes());
        let group = &rows.owners().expect("the rows are spread").group;
        let dealt = rows.deal(indices, |to: &Share| {
            let rows = Cow::Borrowed(&to.asked);
            group.ask(to.peer, Topic::NarrowRows, &NarrowAsked { rows, narrow })
        });
        for (at, (row, &place)) in dealt.rows.iter().zip(&dealt.places).enumerate() {
            (dealt.rows.get(at + LOOKAHEAD)).inspect(|later| prefetch_row(later));
            writer.write(
                widener.read(row),
                &mut out[place as usize * width..][..width],
            );
        }
        let has_scales = narrow == Narrow::Int8;
        let mut scales = vec![0f32; if has_scales { indices.len() } else { 0 }];
        for (&place, &scale) in dealt.places.iter().zip(&writer.scales) {
            scales[place as usize] = scale;
        }
        for (share, call) in dealt.calls {
            let answer = call.bytes(&NEVER)?;
            let mut rest = share.place(&answer, width, out)?;
            if has_scales {
                rest = share.place(
                    rest,
                    size_of::<f32>(),
                    bytemuck::cast_slice_mut(&mut scales),
                )?;
            }
            PeerError::unless(rest.is_empty())?;
        }
        writer.scales = scales;
        Ok(())
    }
}
