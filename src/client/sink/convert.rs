//! Makes delivered rows of those that were sent: ids as int64, and quantized rows in their stored
//! dtype, with the cache's rows between them.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use hopfeed_proto::Field;
use hopfeed_store::quantization::{Codec, LOOKAHEAD, Levels, prefetch_row};
use hopfeed_store::{Dtype, prefetch_early};

use super::cache::{Lookup, RowCache};
use crate::Error;

enum Conversion {
    Copy,
    WidenIds,
    /// The codec of int4 is known only once its levels have come.
    Dequantize(Option<Codec>),
}

pub(super) struct Converter {
    pub dtype: Dtype,
    pub sent_row_bytes: usize,
    pub row_bytes: usize,
    conversion: Conversion,
    pub cached: Option<(Arc<RowCache>, Lookup)>,
}

/// Some consecutive rows as they travel. `scales` is empty where they have none.
#[derive(Clone, Copy, Default)]
pub(super) struct SentRows<'a> {
    pub values: &'a [u8],
    pub scales: &'a [f32],
}

impl<'a> SentRows<'a> {
    #[inline(always)]
    fn row(self, index: usize, bytes: usize) -> (&'a [u8], f32) {
        let scale = self.scales.get(index).copied().unwrap_or(1.0);
        (&self.values[index * bytes..][..bytes], scale)
    }

    #[inline(always)]
    fn prefetch(self, index: usize, bytes: usize) {
        prefetch_row(&self.values[index * bytes..][..bytes]);
        self.scales
            .get(index)
            .inspect(|&scale| prefetch_early(scale));
    }
}

/// The values in a row of a tensor of this shape.
fn width_of(shape: &[i64]) -> Result<usize, Error> {
    let multiply = |width: u32, &dim: &i64| width.checked_mul(dim.try_into().ok()?);
    match shape.iter().skip(1).try_fold(1, multiply) {
        Some(width @ 1..) => Ok(width as usize),
        _ => Err(Error::bad_reply("a shape is impossible")),
    }
}

impl Converter {
    pub fn of_ids(sent: Dtype) -> Result<Self, Error> {
        let conversion = match sent {
            Dtype::Uint32 => Conversion::WidenIds,
            Dtype::Uint64 | Dtype::Int64 => Conversion::Copy,
            _ => return Err(Error::bad_reply(format!("ids cannot be {sent}"))),
        };
        Ok(Self {
            dtype: Dtype::Int64,
            sent_row_bytes: sent.size(),
            row_bytes: size_of::<i64>(),
            conversion,
            cached: None,
        })
    }

    pub fn of_rows(field: &Field, dequantizes: bool) -> Result<Self, Error> {
        let sent_row_bytes = width_of(&field.shape)? * field.dtype.size();
        let as_sent = Self {
            dtype: field.dtype,
            sent_row_bytes,
            row_bytes: sent_row_bytes,
            conversion: Conversion::Copy,
            cached: None,
        };
        let Some(quantized) = field.quantized.as_ref().filter(|_| dequantizes) else {
            return Ok(as_sent);
        };
        let (dtype, width) = (quantized.wide_dtype, width_of(&quantized.wide_shape)?);
        if !dtype.is_float() || quantized.quantization.code_bytes(width) != sent_row_bytes {
            return Err(Error::bad_reply("its codes do not fit their rows"));
        }
        Ok(Self {
            dtype,
            row_bytes: width * dtype.size(),
            conversion: Conversion::Dequantize(Codec::new(quantized.quantization, width)),
            ..as_sent
        })
    }

    pub fn dequantizes(&self) -> bool {
        matches!(self.conversion, Conversion::Dequantize(_))
    }

    pub fn lacks_levels(&self) -> bool {
        matches!(self.conversion, Conversion::Dequantize(None))
    }

    pub fn set_levels(&mut self, table: &[f32]) -> Result<(), Error> {
        if table.len() * self.dtype.size() != 2 * self.row_bytes {
            return Err(Error::bad_reply("its levels do not fit their rows"));
        }
        let levels = Levels::from_table(table.to_vec());
        self.conversion = Conversion::Dequantize(Some(Codec::int4(levels.into())));
        Ok(())
    }

    /// The delivered rows that can be written once these sent ones have come.
    pub fn delivered_rows(&self, sent: Range<usize>) -> Range<usize> {
        let Some((_, Lookup { slots, missing })) = &self.cached else {
            return sent;
        };
        let before = |row: usize| missing.get(row).map_or(slots.len(), |&row| row as usize);
        let start = if sent.start == 0 {
            0
        } else {
            before(sent.start)
        };
        start..before(sent.end)
    }

    /// The sent rows among these delivered ones.
    pub fn sent_rows(&self, delivered: Range<usize>) -> Range<usize> {
        let Some((_, Lookup { missing, .. })) = &self.cached else {
            return delivered;
        };
        let before = |end: usize| missing.partition_point(|&row| (row as usize) < end);
        before(delivered.start)..before(delivered.end)
    }

    #[inline(always)]
    fn convert(&self, (sent, scale): (&[u8], f32), scratch: &mut Vec<f32>, out: &mut [u8]) {
        match &self.conversion {
            Conversion::Copy => out.copy_from_slice(sent),
            Conversion::WidenIds => (cast_slice_mut(out).iter_mut().zip(cast_slice(sent)))
                .for_each(|(out, &id): (&mut i64, &u32)| *out = id.into()),
            Conversion::Dequantize(codec) => (codec.as_ref().expect("its levels are set"))
                .decode_as((sent, scale), self.dtype, scratch, out),
        }
    }

    /// Writes the delivered rows from `first` on, given the sent ones among them.
    pub fn write(&self, first: usize, sent: SentRows, out: &mut [u8]) {
        let (width, scratch) = (self.sent_row_bytes, &mut Vec::new());
        let Some((cache, Lookup { slots, missing })) = &self.cached else {
            if !self.dequantizes() {
                return self.convert((sent.values, 1.0), scratch, out);
            }
            return (out.chunks_exact_mut(self.row_bytes).enumerate())
                .for_each(|(row, out)| self.convert(sent.row(row, width), scratch, out));
        };
        let (kept, mut taken) = (cache.sent_rows(), 0);
        let missing = &missing[self.sent_rows(first..first).start..];
        for (row, out) in (first..).zip(out.chunks_exact_mut(self.row_bytes)) {
            if let Some(&later) = slots.get(row + LOOKAHEAD) {
                kept.prefetch(later as usize, width);
            }
            let is_sent = missing.get(taken) == Some(&(row as u32));
            let (from, at) =
                select_unpredictable(is_sent, (&sent, taken), (&kept, slots[row] as usize));
            self.convert(from.row(at, width), scratch, out);
            taken += usize::from(is_sent);
        }
    }

    /// Writes each sent row where it belongs in the whole tensor. `places` count the sent rows.
    pub fn scatter(&self, places: &[u32], sent: SentRows, out: &mut [u8]) {
        let missing = self.cached.as_ref().map(|(_, lookup)| &lookup.missing);
        let row_of = |place: u32| missing.map_or(place, |rows| rows[place as usize]) as usize;
        let rows = (places.iter().enumerate()).map(|(at, &place)| (row_of(place), at));
        self.write_scattered(rows, sent, out);
    }

    /// Writes the rows that the cache has, and no others.
    pub fn write_cached(&self, out: &mut [u8]) {
        if let Some((cache, Lookup { slots, missing })) = &self.cached {
            let mut is_cached = vec![true; slots.len()];
            (missing.iter()).for_each(|&row| is_cached[row as usize] = false);
            let rows = (slots.iter().enumerate()).map(|(row, &slot)| (row, slot as usize));
            let rows = Vec::from_iter(rows.filter(|&(row, _)| is_cached[row]));
            self.write_scattered(rows.into_iter(), cache.sent_rows(), out);
        }
    }

    /// Each of `rows` is a row of `out`, and one of `from`.
    fn write_scattered(
        &self,
        rows: impl Iterator<Item = (usize, usize)> + Clone,
        from: SentRows,
        out: &mut [u8],
    ) {
        let (bytes, width, scratch) = (self.row_bytes, self.sent_row_bytes, &mut Vec::new());
        let mut later = rows.clone().skip(LOOKAHEAD / 2);
        for (row, at) in rows {
            // The processor cannot foresee these writes, and reads a line before it writes to it.
            if let Some((row, at)) = later.next() {
                prefetch_row(&out[row * bytes..][..bytes]);
                from.prefetch(at, width);
            }
            self.convert(
                from.row(at, width),
                scratch,
                &mut out[row * bytes..][..bytes],
            );
        }
    }
}
