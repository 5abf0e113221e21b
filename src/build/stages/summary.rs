//! What a column of one value a row holds: its range, its NaN, and whether it may be classes.

use hopfeed_schema::are_other_units;
use hopfeed_store::manifest::{Manifest, NodeTypeEntry, SummaryEntry};
use hopfeed_store::{Dtype, Number};
use serde::{Deserialize, Serialize};

use crate::{BuildError, Result};

/// A value's order key, and its bytes.
type Extreme = (u64, [u8; 8]);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Summary {
    num_nan: u64,
    has_fraction: bool,
    range: Option<[Extreme; 2]>,
}

impl Summary {
    #[inline(always)]
    pub fn add(&mut self, dtype: Dtype, value: &[u8]) {
        let number = dtype.read(value);
        if number.is_nan() {
            self.num_nan += 1;
            return;
        }
        self.has_fraction |= number.whole().is_none();
        let key = dtype.order_key(value);
        if (self.range).is_none_or(|[least, most]| key < least.0 || key > most.0) {
            let mut bytes = [0; 8];
            bytes[..value.len()].copy_from_slice(value);
            self.widen([(key, bytes); 2]);
        }
    }

    /// Of 0.0 and -0.0, which have one key, the first stays.
    fn widen(&mut self, [least, most]: [Extreme; 2]) {
        let [known_least, known_most] = self.range.get_or_insert([least, most]);
        if least.0 < known_least.0 {
            *known_least = least;
        }
        if most.0 > known_most.0 {
            *known_most = most;
        }
    }

    pub fn merge(mut self, later: Self) -> Self {
        self.num_nan += later.num_nan;
        self.has_fraction |= later.has_fraction;
        later.range.into_iter().for_each(|range| self.widen(range));
        self
    }

    fn range(self, dtype: Dtype) -> Option<[Number; 2]> {
        (self.range).map(|range| range.map(|(_, bytes)| dtype.read(&bytes)))
    }

    /// The largest value plus one, if all are whole. NaN marks a node without a label.
    pub fn num_classes(self, dtype: Dtype) -> Option<u64> {
        let most = self.range(dtype).map_or(Some(-1), |[_, most]| most.whole());
        let count = most.filter(|_| !self.has_fraction)?.saturating_add(1);
        count.max(0).try_into().ok()
    }

    pub fn entry(self, dtype: Dtype) -> SummaryEntry {
        SummaryEntry {
            num_nan: self.num_nan,
            range: (self.range(dtype)).map(|range| range.map(|number| number.to_string())),
        }
    }
}

/// Beside a table in milliseconds, every seed would see all rows of one in seconds.
pub fn check_time_units(manifest: &Manifest) -> Result<()> {
    fn range_of(nodes: &NodeTypeEntry) -> Option<(&str, f64, f64)> {
        let time = (nodes.columns.iter()).find(|of| Some(&of.name) == nodes.time.as_ref())?;
        let [least, most] = time.summary.as_ref()?.range.as_ref()?;
        let is_plain = !time.is_timestamp && !time.is_seconds;
        is_plain.then_some((&nodes.name, least.parse().ok()?, most.parse().ok()?))
    }
    let ranges = Vec::from_iter(manifest.node_types.iter().filter_map(range_of));
    for (one, _, most) in &ranges {
        if let Some((other, least, _)) = ranges
            .iter()
            .find(|(_, least, _)| are_other_units(*most, *least))
        {
            return Err(BuildError::invalid(format!(
                "the times of {one:?} end at {most} and those of {other:?} start at {least}, so \
                 they are in different units; write all in one, or as timestamps"
            )));
        }
    }
    Ok(())
}
